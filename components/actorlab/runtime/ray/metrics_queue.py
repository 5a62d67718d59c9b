"""Carrying a training's reports from its first worker to the process that started it."""

import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ray.util.queue import Queue

from actorlab.core.errors import redact_secrets
from actorlab.core.progress import format_duration, progress_bar
from actorlab.runtime.ray.cluster import pinned_to_node
from actorlab.training.task import SECONDS_LEFT, Reporter

LAST_WORDS_SECONDS = 10  # for the reports of a training that has failed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class QueueReporter:
    queue: Queue
    sender: int = 0

    def report(self, step: int, metrics: dict[str, float]) -> None:
        self.queue.put((self.sender, step, metrics))


@contextmanager
def relay(reporter: Reporter, name: str, steps: int) -> Iterator[Reporter]:
    """For workers: its reports reach `reporter` and a progress bar."""
    queue = Queue(actor_options=pinned_to_node())

    def pass_on() -> None:
        shown: dict[str, str] = {}
        unsent: list[tuple[int, dict[str, float]]] = []
        with progress_bar(f"Training {name}", steps, "step") as bar:
            for _, step, metrics in iter(queue.get, None):
                if seconds := metrics.get(SECONDS_LEFT):
                    with bar.external_write_mode(sys.stderr):
                        log.info(
                            "Training %s needs about %s more, not counting validation.", name, format_duration(seconds)
                        )
                shown |= {
                    key[6:]: f"{value:.3f}"
                    for key, value in metrics.items()
                    if key.startswith(("train/loss", "train/val"))
                }
                bar.set_postfix(shown, refresh=False)
                bar.update(step - bar.n)
                unsent.append((step, metrics))
                _send(unsent, reporter)

    # A daemon, as it may be waiting for MLflow when the flow is told to stop.
    passing = threading.Thread(target=pass_on, daemon=True)
    passing.start()
    patience = None
    try:
        yield QueueReporter(queue)
    except BaseException:
        patience = LAST_WORDS_SECONDS
        raise
    finally:
        queue.put(None)
        passing.join(patience)


def _send(unsent: list[tuple[int, dict[str, float]]], reporter: Reporter) -> None:
    """What cannot be logged now is tried again with the next report: curves are not worth a training."""
    try:
        while unsent:
            reporter.report(*unsent[0])
            unsent.pop(0)
    except Exception as error:
        log.warning("%d reports are not logged yet: %s", len(unsent), redact_secrets(str(error)))
