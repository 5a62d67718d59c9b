"""Stopping a command that is blocked, from a thread that has found a reason to."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from actorlab.core.errors import UserError


@contextmanager
def watchdog(check: Callable[[], None], seconds: float) -> Iterator[None]:
    """Calls `check` this often. A `UserError` of its own is raised in the main thread, whatever that is waiting for."""
    faults: list[UserError] = []
    done = threading.Event()

    def watch() -> None:
        try:
            while not done.wait(seconds):
                check()
        except UserError as fault:
            faults.append(fault)
            if not done.is_set():
                signal.pthread_kill(main_thread, signal.SIGUSR2)

    # Ray's waits let only an interrupt through, and a job in the background may be ignoring SIGINT.
    signal.signal(signal.SIGUSR2, signal.default_int_handler)
    main_thread, watching = threading.get_ident(), threading.Thread(target=watch, daemon=True)
    watching.start()
    try:
        yield
    except KeyboardInterrupt:
        if faults:
            raise faults[0] from None
        raise
    finally:
        done.set()
        watching.join(seconds)
