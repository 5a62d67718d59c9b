"""The one loop that gives jobs to Ray's workers: for ingest, features, detections, prediction and trainings.

A caller chooses the workers and the retry policy. An `ActorWorker` keeps a model in its process from job to job.
A `TaskWorker` holds nothing between jobs, and Ray runs each job in whichever process is free.

torch is imported late here, as the workers that store videos import this module and do not need it.
"""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import ray
from ray.exceptions import RayError, RayTaskError

from actorlab.core.errors import UserError
from actorlab.core.executor import Workload
from actorlab.core.paths import RemotePath, StoragePath, prefetch_to_cache
from actorlab.runtime.ray.cluster import get_result, has_cluster, has_gpus, pinned_to_node, ray_cluster
from actorlab.runtime.ray.resources import Resources, allocate_replicas, node_resources, require_resources

# People or keyframes, times cores. With less, starting a cluster on the CPU tends to cost more than it saves.
MIN_WORK_FOR_CLUSTER = 2000
MAX_DEATHS = 4  # of workers on one job; a fault that comes back more often is no accident

# Takes a job, its latest error and its number of failures. Returns the job to run next, or raises to give it up.
RetryPolicy = Callable[[Any, RayError, int], Any]

log = logging.getLogger(__name__)


class Outcome(NamedTuple):
    """A job that has ended, with its result or with the error for which it was given up."""

    job: Any
    result: Any = None
    error: Exception | None = None

    def get(self) -> Any:
        """Return the result, or raise the error."""
        if self.error:
            raise self.error
        return self.result


@dataclass
class _Submission:
    job: Any
    failures: int = 0


@dataclass(eq=False)
class _Slot:
    """A worker with its jobs: the one that it is running, and the one whose files it is fetching."""

    worker: ActorWorker | TaskWorker
    jobs: deque[_Submission] = field(default_factory=deque)


class RayExecutor:
    """Runs each submitted job on one of its workers. Leaving its `with` block stops whatever is still running.

    A worker gets jobs only once it has started, so no job waits for a node that may never come. A `UserError` ends
    its job at once, and `retry` decides about every other failure.
    """

    def __init__(self, workers: Iterable[ActorWorker | TaskWorker], retry: RetryPolicy) -> None:
        self._slots, self._retry = [_Slot(worker) for worker in workers], retry
        self._waiting: deque[_Submission] = deque()
        self._busy: dict[ray.ObjectRef, _Slot] = {}  # starting, or running a job
        self._idle: list[_Slot] = []
        self.unfinished = 0  # submitted jobs whose outcome `wait` has yet to return

    def __enter__(self) -> Self:
        for slot in self._slots:
            self._start(slot)
        return self

    def __exit__(self, *exception: object) -> None:
        for slot in self._slots:
            slot.worker.stop()

    def run(self, jobs: Iterable[Any]) -> Iterator[Outcome]:
        """Submit the jobs, and yield their outcomes as they end."""
        for job in jobs:
            self.submit(job)
        while self.unfinished:
            if outcome := self.wait():
                yield outcome

    def submit(self, job: Any) -> None:
        """Queue a job. It is given to a worker in a later call of `wait`."""
        self._waiting.append(_Submission(job))
        self.unfinished += 1

    def wait(self) -> Outcome | None:
        """Wait for the next event, and return its job's outcome if it was the end of a job."""
        self._dispatch()
        ready, _ = ray.wait(list(self._busy))
        slot = self._busy.pop(ready[0])
        try:
            outcome = self._finish(slot, get_result(ready[0]))
        except UserError as error:
            outcome = self._finish(slot, error=error)
        except RayError as error:
            outcome = self._recover(slot, error)
        if outcome:
            self.unfinished -= 1
            if not outcome.error:  # so that the worker is busy while our caller handles the result
                self._dispatch()
        return outcome

    def _start(self, slot: _Slot) -> None:
        if started := slot.worker.start():
            self._busy[started] = slot
        else:
            self._idle.append(slot)

    def _dispatch(self) -> None:
        for slot in [slot for slot in self._idle if slot.jobs or self._waiting]:
            if not slot.jobs and self._waiting:
                slot.jobs.append(self._waiting.popleft())
            # Near the end no job is reserved ahead, as another worker may be free sooner.
            if slot.worker.prefetches and len(self._waiting) > len(self._slots):
                slot.jobs.append(self._waiting.popleft())
            if slot.jobs:
                self._idle.remove(slot)
                self._busy[slot.worker.run(*(submission.job for submission in slot.jobs))] = slot

    def _finish(self, slot: _Slot, result: Any = None, error: Exception | None = None) -> Outcome | None:
        self._idle.append(slot)
        return Outcome(slot.jobs.popleft().job, result, error) if slot.jobs else None  # or it has only started

    def _recover(self, slot: _Slot, error: RayError) -> Outcome | None:
        """Replace a worker that has died or failed, and queue its jobs again."""
        if getattr(error, "actor_init_failed", False):
            raise error
        outcome = None
        if slot.jobs:
            failed = slot.jobs[0]
            failed.failures += 1
            try:
                failed.job = self._retry(failed.job, error, failed.failures)
            except (UserError, RayError) as final:
                outcome = Outcome(slot.jobs.popleft().job, error=final)
        self._waiting.extendleft(reversed(slot.jobs))
        slot.jobs.clear()
        slot.worker.stop()
        # Idle workers may have been on the same node. They are checked, so that their deaths count against no job.
        unchecked, self._idle = [slot, *self._idle], []
        for other in unchecked:
            self._start(other)
        return outcome


class ActorWorker:
    """A process that holds its cores or its GPU, and one copy of a function, until the executor ends.

    `function` is an object in Ray's store. With `prefetches` it must be a `Workload`, and the next job's files are
    fetched while a job runs.
    """

    def __init__(self, function: ray.ObjectRef, resources: Resources, prefetches: bool = False) -> None:
        self._function, self._resources, self.prefetches = function, resources, prefetches
        self._actor: Any = None

    def start(self) -> ray.ObjectRef:
        """Start the process unless it is running, and return a reference that is ready once it answers."""
        if self._actor is None:
            actor = ray.remote(_Actor).options(**self._resources.actor_options())
            self._actor = actor.remote(self._function, self._resources.cores)
        return self._actor.__ray_ready__.remote()

    def run(self, job: Any, *next_jobs: Any) -> ray.ObjectRef:
        """Start a job, and return the reference to its result."""
        return self._actor.run.remote(job, next_jobs)

    def stop(self) -> None:
        """End the process."""
        if self._actor is not None:
            ray.kill(self._actor)
            self._actor = None


class _Actor:
    def __init__(self, function: Any, cores: int) -> None:
        use_cores(cores)
        self._function = function

    def run(self, job: Any, next_jobs: Sequence[Any]) -> Any:
        start_prefetch(path for one in next_jobs for path in self._function.reads(one))
        return self._function(job)


class TaskWorker:
    """Room for one Ray task at a time. `launch` starts a job's task, with whatever resources that job needs."""

    prefetches = False  # nobody knows on which node the next job will run

    def __init__(self, launch: Callable[[Any], ray.ObjectRef]) -> None:
        self._launch = launch
        self._latest: ray.ObjectRef | None = None

    def start(self) -> None:
        """Do nothing, as Ray finds a process for each task."""

    def run(self, job: Any) -> ray.ObjectRef:
        """Start a job, and return the reference to its result."""
        self._latest = self._launch(job)
        return self._latest

    def stop(self) -> None:
        """Kill the latest task, if it is still running."""
        if self._latest and not ray.wait([self._latest], timeout=0)[0]:
            ray.cancel(self._latest, force=True)
        self._latest = None


class WorkersDied(UserError):
    """The workers that took one job died, one after another."""


def retry_lost_workers(max_deaths: int) -> RetryPolicy:
    """Make a policy that runs a job again until this many workers have died on it, but not after an exception."""

    def retry(job: Any, error: RayError, failures: int) -> Any:
        if isinstance(error, RayTaskError):
            raise error
        if failures >= max_deaths:
            raise WorkersDied(f"Workers kept dying on the same videos, perhaps for lack of memory. Ray says: {error}")
        log.warning("A worker was lost, so its videos go to the others.")
        return job

    return retry


def map_on_cluster(workload: Workload, jobs: Sequence[Any]) -> Iterator[Any]:
    """Run a model's jobs on every GPU or core of the cluster, or in this process if they are few.

    This is the `Executor` that stages give to models. It yields each job's result once, in any order.
    """
    import torch

    if not jobs or not (has_cluster() or _is_worth_a_cluster(workload, jobs)):
        yield from map(workload, jobs)
        torch.cuda.empty_cache()  # a training's worker may need this GPU next
        return
    with ray_cluster(gpus=has_gpus()):
        replicas, shared = allocate_replicas(node_resources())[: len(jobs)], ray.put(workload)
        workers = [ActorWorker(shared, resources, prefetches=True) for resources in replicas]
        with require_resources(min(replicas)), RayExecutor(workers, retry_lost_workers(MAX_DEATHS)) as executor:
            yield from map(Outcome.get, executor.run(jobs))


def _is_worth_a_cluster(workload: Workload, jobs: Sequence[Any]) -> bool:
    """No clock has a say in this, so that one machine always computes a result in the same way."""
    import torch

    if has_gpus():
        return min(torch.cuda.device_count(), len(jobs)) > 1
    return len(jobs) > 1 and sum(map(workload.size, jobs)) * torch.get_num_threads() >= MIN_WORK_FOR_CLUSTER


def use_cores(cores: int) -> None:
    """Give torch one thread for each core that Ray has reserved for this process."""
    import torch

    torch.set_num_threads(max(1, cores))


def start_prefetch(paths: Iterable[StoragePath]) -> ray.ObjectRef | None:
    """Start fetching remote files into this node's cache, in another process, whose threads cannot slow this one."""
    remote = [path for path in paths if isinstance(path, RemotePath)]
    return _prefetch.options(**pinned_to_node()).remote(remote) if remote else None


_prefetch = ray.remote(max_retries=0)(prefetch_to_cache)
