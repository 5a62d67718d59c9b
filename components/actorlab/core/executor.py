"""Work that can be shared among processes, here or on a cluster."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from actorlab.core.paths import StoragePath


class Workload(Protocol):
    """It is pickled to each process once, so it can keep a model between jobs. A job may be run again after a fault."""

    def __call__(self, job: Any, /) -> Any: ...

    def size(self, job: Any, /) -> int:
        """How many people or keyframes go through the model."""

    def reads(self, job: Any, /) -> Iterable[StoragePath]:
        """What is worth fetching before the job starts."""


# Yields each job's result once, in any order. `map` will do.
Executor = Callable[[Workload, Sequence[Any]], Iterable[Any]]
