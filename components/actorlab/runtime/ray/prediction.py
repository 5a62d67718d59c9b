"""Spreading a batch of videos over the cluster, with Ray Data."""

import gc
import logging
from collections import Counter
from collections.abc import Iterator
from typing import Any

import ray
import ray.data
import torch

from actorlab.core.errors import UserError
from actorlab.inference.batch import BatchPredictor, VideoResult
from actorlab.runtime.ray.cluster import pinned_to_node, ray_cluster
from actorlab.runtime.ray.resources import Resources, allocate_replicas, node_resources, require_resources

# A worker idles between two blocks for about as long as a short video takes, so among thousands a block has several.
MOST_IN_A_BLOCK, BLOCKS_PER_WORKER = 32, 50


def predict_on_cluster(batch: BatchPredictor) -> Iterator[tuple[int, VideoResult]]:
    """Each job's number and what `BatchPredictor.run` says of it, in any order."""
    with ray_cluster(gpus=torch.cuda.is_available()):
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        places = allocate_replicas(node_resources())
        with require_resources(min(places)):
            yield from _answers(batch, places)
        gc.collect()  # after a death, a cycle keeps a worker alive, and with it a core or a GPU


def _answers(batch: BatchPredictor, places: list[Resources]) -> Iterator[tuple[int, VideoResult]]:
    if not (count := len(batch.jobs)):
        return
    share, most = min(places), min(count, len(places))
    per_block = max(1, min(MOST_IN_A_BLOCK, count // (BLOCKS_PER_WORKER * len(places))))
    results = ray.data.from_items(list(range(count)), override_num_blocks=count // per_block).map(
        _Worker,
        fn_constructor_args=(batch, share.cores, _start_attempt_counter()),
        # One block at a time, so that none waits behind a long one.
        compute=ray.data.ActorPoolStrategy(
            min_size=1, initial_size=most, max_size=most, max_tasks_in_flight_per_actor=1
        ),
        num_gpus=int(share.gpu),
        num_cpus=share.cores,
    )
    for row in results.iter_rows():
        if row["mistake"]:
            raise UserError(row["mistake"])
        yield row["number"], VideoResult(row["fault"], row["notes"])


def _start_attempt_counter() -> Any:
    """Ray Data runs a dead worker's block again, so a file that crashes the decoder would be tried for ever."""

    class Attempts:  # defined here, so that its process need not import this module, and with it torch
        def __init__(self) -> None:
            self._unfinished: Counter[int] = Counter()

        def begin(self, number: int) -> int:
            """Returns how many workers have died on this video."""
            self._unfinished[number] += 1
            return self._unfinished[number] - 1

        def finish(self, number: int) -> None:
            del self._unfinished[number]

    return ray.remote(Attempts).options(**pinned_to_node()).remote()


class _Worker:
    def __init__(self, batch: BatchPredictor, cores: int, attempts: Any) -> None:
        torch.set_num_threads(max(1, cores))
        self._batch, self._attempts = batch, attempts

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        """Ray Data would wrap an exception in its own traceback, so each comes back as text."""
        number = int(row["item"])
        answer = {"number": number, "mistake": "", **VideoResult()._asdict()}
        if ray.get(self._attempts.begin.remote(number)) >= 2:
            return answer | {"fault": "its worker died twice, perhaps for lack of memory"}
        try:
            return answer | self._batch.run(number)._asdict()
        except Exception as error:
            return answer | {"mistake": str(error) or repr(error)}
        finally:
            ray.get(self._attempts.finish.remote(number))
