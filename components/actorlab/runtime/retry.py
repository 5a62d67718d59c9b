"""Waiting out a time when a service cannot be reached."""

import logging
import random
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps

# The services' own clients give up within seconds or minutes.
MAX_OUTAGE_SECONDS, PAUSE_SECONDS = 3600, 5


log = logging.getLogger(__name__)


@dataclass(frozen=True)
class retry:
    """Decorates a call that may be repeated. What the service refuses is not tried again."""

    service: str
    is_outage: Callable[[Exception], bool]

    def __call__[**Arguments, Result](self, call: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        @wraps(call)
        def patiently(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
            deadline, warned = time.monotonic() + MAX_OUTAGE_SECONDS, False
            while True:
                try:
                    return call(*arguments, **options)
                except Exception as error:
                    # A process that is leaving waits for its pools' threads, so they must not wait for the service.
                    is_leaving = threading._SHUTTING_DOWN  # type: ignore[attr-defined]
                    if not self.is_outage(error) or time.monotonic() > deadline or is_leaving:
                        raise
                    if not warned:
                        log.warning("%s is not answering (%s). Waiting for it.", self.service, type(error).__name__)
                        warned = True
                    time.sleep(PAUSE_SECONDS * random.uniform(0.5, 1))  # so that workers do not all come back at once

        return patiently
