"""Spreading a batch of videos over the cluster, with Ray Data."""

import gc
import logging
from collections.abc import Iterator
from typing import Any

import ray
import ray.data
import torch

from actorlab.components.errors import UserError
from actorlab.components.inference.batch import Batch
from actorlab.components.platform.capacity import needing, node_resources
from actorlab.components.platform.cluster import ray_cluster
from actorlab.components.platform.placement import Share, model_places

# A worker idles between two blocks for about as long as a short video takes, so among thousands a block has several.
MOST_IN_A_BLOCK, BLOCKS_PER_WORKER = 32, 50


def predict_on_cluster(batch: Batch) -> Iterator[tuple[int, str | None]]:
    """Each job's number and what `Batch.run` says of it, in any order."""
    with ray_cluster(gpus=torch.cuda.is_available()):
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        context = ray.data.DataContext.get_current()
        context.enable_progress_bars = context.print_on_execution_start = False
        context.max_errored_blocks = -1  # a lost block does not end the others
        places, unanswered = model_places(node_resources()), set(range(len(batch.jobs)))
        together = min(MOST_IN_A_BLOCK, len(unanswered) // (BLOCKS_PER_WORKER * len(places)))
        with needing(min(places)):
            # A video that kills its worker takes its block along, so what is left is then tried one by one.
            for size in (together, 1) if together > 1 else (1,):
                for number, fault in _answers(batch, sorted(unanswered), size, places):
                    unanswered.remove(number)
                    yield number, fault
                gc.collect()  # after a death, a cycle keeps a worker alive, and with it a core or a GPU
        yield from ((number, "its worker died twice, perhaps for lack of memory") for number in unanswered)


def _answers(batch: Batch, numbers: list[int], per_block: int, places: list[Share]) -> Iterator[tuple[int, str | None]]:
    if not numbers:
        return
    share, most = min(places), min(len(numbers), len(places))
    results = ray.data.from_items(numbers, override_num_blocks=len(numbers) // per_block).map(
        _Worker,
        fn_constructor_args=(batch, share.cores),
        # One block at a time, so that a worker that dies takes no other with it and none waits behind a long one.
        compute=ray.data.ActorPoolStrategy(
            min_size=1, initial_size=most, max_size=most, max_tasks_in_flight_per_actor=1
        ),
        num_gpus=int(share.gpu),
        num_cpus=share.cores,
        max_task_retries=1,  # by default, a file that crashes the decoder would be tried for ever
    )
    for row in results.iter_rows():
        if row["mistake"]:
            raise UserError(row["mistake"])
        yield row["number"], row["fault"] or None


class _Worker:
    def __init__(self, batch: Batch, cores: int) -> None:
        torch.set_num_threads(max(1, cores))
        self._batch = batch

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        """Ray Data would drop an exception with its block, so each comes back as text."""
        answer = {"number": int(row["item"]), "fault": "", "mistake": ""}
        try:
            return answer | {"fault": self._batch.run(int(row["item"])) or ""}
        except Exception as error:
            return answer | {"mistake": str(error) or repr(error)}
