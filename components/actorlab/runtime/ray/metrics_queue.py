"""Carrying a training's metrics from its first worker to the process that started it, so workers need no MLflow."""

import logging
import sys
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import ray

from actorlab.core.errors import redact_secrets
from actorlab.core.progress import format_duration, progress_bar
from actorlab.runtime.ray.cluster import current_node_id, pinned_to_node
from actorlab.training.task import SECONDS_LEFT, Reporter

POLL_SECONDS = 0.5
FLUSH_SECONDS = 10  # the longest wait for the last metrics of a training that has failed

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MetricsQueue:
    """A `Reporter` that can be pickled to workers. The process that made it reads their reports with `drain`."""

    sender: int = 0  # tells apart the trainings that use copies of one queue
    key: str = field(default_factory=lambda: uuid.uuid4().hex)
    actor: Any = field(default_factory=lambda: _this_connections_actor())

    def report(self, step: int, metrics: dict[str, float]) -> None:
        """Add a step's metrics to the queue."""
        ray.get(self.actor.put.remote(self.key, (self.sender, step, metrics)))

    def drain(self) -> list[tuple[int, int, dict[str, float]]]:
        """Remove and return the sender, step and metrics of every report so far, oldest first."""
        return ray.get(self.actor.drain.remote(self.key))


def _this_connections_actor() -> Any:
    return _queue_actor(current_node_id(), ray.get_runtime_context().get_job_id())


@cache
def _queue_actor(node: str, job: str) -> Any:
    """One process holds all the queues of one connection to Ray, which the arguments identify."""

    class Queues:  # defined here, so that its process need not import this module, and with it torch
        def __init__(self) -> None:
            self._reports: defaultdict[str, list[object]] = defaultdict(list)

        def put(self, key: str, report: object) -> None:
            self._reports[key].append(report)

        def drain(self, key: str) -> list[object]:
            return self._reports.pop(key, [])

    return ray.remote(Queues).options(**pinned_to_node(node)).remote()


@contextmanager
def forward_metrics(reporter: Reporter, name: str, steps: int) -> Iterator[MetricsQueue]:
    """Yield a queue for a training's workers. A thread passes its reports on to `reporter` and to a progress bar."""
    queue, done = MetricsQueue(), threading.Event()

    def reports() -> Iterator[tuple[int, int, dict[str, float]]]:
        while not done.wait(POLL_SECONDS):
            yield from queue.drain()
        yield from queue.drain()

    def forward() -> None:
        shown: dict[str, str] = {}
        unsent: list[tuple[int, dict[str, float]]] = []
        with progress_bar(f"Training {name}", steps, "step") as bar:
            for _, step, metrics in reports():
                if seconds := metrics.get(SECONDS_LEFT):
                    with bar.external_write_mode(sys.stderr):
                        left = format_duration(seconds)
                        log.info("Training %s needs about %s more, not counting validation.", name, left)
                shown |= {
                    key.removeprefix("train/"): f"{value:.3f}"
                    for key, value in metrics.items()
                    if key.startswith(("train/loss", "train/val"))
                }
                bar.set_postfix(shown, refresh=False)
                bar.update(step - bar.n)
                unsent.append((step, metrics))
                _send(unsent, reporter)

    # A daemon, as it may be waiting for MLflow when the command is told to stop.
    thread = threading.Thread(target=forward, daemon=True)
    thread.start()
    timeout = None
    try:
        yield queue
    except BaseException:
        timeout = FLUSH_SECONDS
        raise
    finally:
        done.set()
        thread.join(timeout)


def _send(unsent: list[tuple[int, dict[str, float]]], reporter: Reporter) -> None:
    """What cannot be logged now is tried again with the next report, as curves are not worth a failed training."""
    try:
        while unsent:
            reporter.report(*unsent[0])
            unsent.pop(0)
    except Exception as error:
        log.warning("The metrics of %d steps are not logged yet: %s", len(unsent), redact_secrets(str(error)))
