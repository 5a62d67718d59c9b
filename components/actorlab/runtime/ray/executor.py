"""Running one piece of work over many jobs, on every GPU or core of the cluster."""

import logging
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray
import torch

from actorlab.core.errors import UserError
from actorlab.core.executor import Workload
from actorlab.core.paths import RemotePath, StoragePath, prefetch_to_cache
from actorlab.runtime.ray.cluster import get_result, has_cluster, pinned_to_node, ray_cluster
from actorlab.runtime.ray.resources import Resources, allocate_replicas, node_resources, require_resources

# People or keyframes, times cores. With less, starting one on the CPU tends to cost more than it saves.
WORTH_A_CLUSTER = 2000
MAX_DEATHS = 4  # of workers on one job; a fault that comes back more often is no accident

log = logging.getLogger(__name__)


def map_on_cluster(work: Workload, jobs: Sequence[Any]) -> Iterator[Any]:
    """Results come in any order, one for each job. A lost worker's jobs go to the others."""
    if not jobs or not (has_cluster() or _is_worth_a_cluster(work, jobs)):
        yield from map(work, jobs)
        torch.cuda.empty_cache()  # a training's worker may need this GPU next
        return
    with ray_cluster(gpus=torch.cuda.is_available()):
        shares = allocate_replicas(node_resources())[: len(jobs)]
        with require_resources(min(shares)):
            yield from _Pool(work, jobs).results(shares)


def _is_worth_a_cluster(work: Workload, jobs: Sequence[Any]) -> bool:
    """It goes by no clock, so that one machine always computes a result in the same way."""
    if torch.cuda.is_available():
        return min(torch.cuda.device_count(), len(jobs)) > 1
    return len(jobs) > 1 and sum(map(work.size, jobs)) * torch.get_num_threads() >= WORTH_A_CLUSTER


def start_prefetch(places: Iterable[StoragePath]) -> ray.ObjectRef | None:
    """Into this node's cache, by a process of its own, whose threads take no time from a training."""
    remotes = [place for place in places if isinstance(place, RemotePath)]
    return _fetch_ahead.options(**pinned_to_node()).remote(remotes) if remotes else None


_fetch_ahead = ray.remote(max_retries=0)(prefetch_to_cache)


class _Worker:
    def __init__(self, work: Workload, cores: int) -> None:
        torch.set_num_threads(max(1, cores))
        self._work = work

    def run(self, job: Any, next_jobs: list[Any]) -> Any:
        start_prefetch(place for one in next_jobs for place in self._work.reads(one))
        return self._work(job)


@dataclass(eq=False)
class _Hand:
    """A worker, and the numbers of its jobs: the one that it is running, and the one that it is fetching for."""

    actor: Any
    share: Resources
    numbers: deque[int] = field(default_factory=deque)


class _Pool:
    """A worker gets jobs only once it has started, so none waits for a node that may never come."""

    def __init__(self, work: Workload, jobs: Sequence[Any]) -> None:
        self._work, self._jobs, self._waiting = ray.put(work), jobs, deque(range(len(jobs)))
        self._busy: dict[ray.ObjectRef, _Hand] = {}
        self._idle: list[_Hand] = []
        self._deaths: Counter[int] = Counter()

    def results(self, shares: list[Resources]) -> Iterator[Any]:
        for share in shares:
            self._hire(share)
        try:
            while self._waiting or any(hand.numbers for hand in self._busy.values()):
                (done,), _ = ray.wait(list(self._busy))
                hand = self._busy.pop(done)
                try:
                    result = get_result(done)
                except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
                    self._replace(hand, error)
                else:
                    self._idle.append(hand)
                    if hand.numbers:
                        hand.numbers.popleft()
                        yield result
                self._deal()
        finally:
            for hand in (*self._busy.values(), *self._idle):
                ray.kill(hand.actor)

    def _hire(self, share: Resources) -> None:
        remote = ray.remote(_Worker).options(num_gpus=int(share.gpu), num_cpus=share.cores)
        self._await(_Hand(remote.remote(self._work, share.cores), share))

    def _replace(self, hand: _Hand, error: ray.exceptions.RayError) -> None:
        if getattr(error, "actor_init_failed", False):
            raise error
        self._deaths.update(list(hand.numbers)[:1])
        if MAX_DEATHS in self._deaths.values():
            raise UserError(
                f"{MAX_DEATHS} workers died on the same videos, perhaps for lack of memory. The last: {error}"
            )
        log.warning("A worker was lost, so others take its videos.")
        ray.kill(hand.actor)
        self._waiting.extendleft(reversed(hand.numbers))
        self._hire(hand.share)
        while self._idle:  # they may have been on the same node, and their deaths are no job's fault
            self._await(self._idle.pop())

    def _await(self, hand: _Hand) -> None:
        self._busy[hand.actor.__ray_ready__.remote()] = hand

    def _deal(self) -> None:
        for hand in [hand for hand in self._idle if hand.numbers or self._waiting]:
            if not hand.numbers and self._waiting:
                hand.numbers.append(self._waiting.popleft())
            if len(self._waiting) > len(self._busy) + len(self._idle):  # near the end, another may be free sooner
                hand.numbers.append(self._waiting.popleft())
            if hand.numbers:
                job, *next_jobs = (self._jobs[number] for number in hand.numbers)
                self._idle.remove(hand)
                self._busy[hand.actor.run.remote(job, next_jobs)] = hand
