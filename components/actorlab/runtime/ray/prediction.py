"""Predicting on many videos at once, with a copy of the model on every GPU or every few cores of the cluster."""

from collections.abc import Iterator
from functools import partial

import ray

from actorlab.core.errors import UserError
from actorlab.inference.batch import BatchPredictor, VideoResult
from actorlab.runtime.ray.cluster import has_gpus, ray_cluster
from actorlab.runtime.ray.executor import ActorWorker, RayExecutor, WorkersDied, retry_lost_workers
from actorlab.runtime.ray.resources import allocate_replicas, node_resources, require_resources


def predict_on_cluster(batch: BatchPredictor) -> Iterator[tuple[int, VideoResult]]:
    """Yield each job's number with its result, in any order. A video that crashes its workers costs only itself."""
    if not batch.jobs:
        return
    with ray_cluster(gpus=has_gpus()):
        replicas, predict = allocate_replicas(node_resources()), ray.put(partial(_predict, batch))
        resources = min(replicas)  # alike for all, so that no score depends on which worker took the video
        workers = [ActorWorker(predict, resources) for _ in replicas[: len(batch.jobs)]]
        with require_resources(resources), RayExecutor(workers, retry_lost_workers(2)) as executor:
            for outcome in executor.run(range(len(batch.jobs))):
                if isinstance(outcome.error, WorkersDied):
                    yield outcome.job, VideoResult("its worker died twice, perhaps for lack of memory")
                else:
                    yield outcome.job, outcome.get()


def _predict(batch: BatchPredictor, number: int) -> VideoResult:
    try:
        return batch.run(number)
    except Exception as error:  # of the options, the model or the disk, and clearer without Ray's traceback
        raise UserError(str(error) or repr(error)) from None
