"""The interface through which models run many jobs, in this process or on a cluster, without importing Ray."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from actorlab.core.paths import StoragePath


class Workload(Protocol):
    """A function of one job. It is pickled to each process once, so it can keep a model between jobs."""

    def __call__(self, job: Any, /) -> Any:
        """Run one job. After a worker is lost, its job is run again."""

    def size(self, job: Any, /) -> int:
        """Count the people or keyframes that the job sends through the model."""

    def reads(self, job: Any, /) -> Iterable[StoragePath]:
        """List the files that are worth fetching before the job starts."""


# An executor yields each job's result once, in any order. The built-in `map` is one.
Executor = Callable[[Workload, Sequence[Any]], Iterable[Any]]
