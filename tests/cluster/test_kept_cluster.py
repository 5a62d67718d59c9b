"""One cluster that serves several stages, and changes none of their results."""

import os
from dataclasses import replace

import psutil
import pytest
import ray
from tiny import Recorder, action_task, detector_task

from actorlab.runtime.ray.cluster import current_node_id, has_cluster, keep_cluster, ray_cluster
from actorlab.runtime.ray.executor import map_on_cluster
from actorlab.runtime.ray.training import TrainingSpec, preload_training_workers, train_on_cluster


class ProcessId:
    def __call__(self, job):
        return os.getpid()

    def size(self, job):
        return 1


def test_keeping_a_cluster_starts_none():
    with keep_cluster():
        assert (list(map_on_cluster(ProcessId(), [0])), ray.is_initialized()) == ([os.getpid()], False)


@pytest.mark.slow
def test_a_kept_cluster_starts_once_and_attracts_no_small_job():
    with keep_cluster():
        with ray_cluster() as private:
            node = current_node_id()
            assert private and has_cluster()
        assert ray.is_initialized() and not has_cluster()
        assert set(map_on_cluster(ProcessId(), [0, 1])) == {os.getpid()}
        with ray_cluster() as private:
            assert (private, current_node_id()) == (True, node)
    assert not ray.is_initialized()


@pytest.mark.slow
def test_a_worker_that_is_used_again_gives_the_weights_of_a_new_one(prepared, tmp_path):
    action, detector = action_task(prepared, "train.steps=6"), detector_task(prepared, "detector.train.steps=3")
    weights = {}

    def spec(name, task):
        def finish(folder):
            weights[name] = (folder / "model.safetensors").read_bytes()

        return TrainingSpec(name, *task, 0, tmp_path / name, Recorder(), finish)

    def workers_with_torch():
        workers = [one for one in psutil.Process().children(recursive=True) if one.name().startswith("ray::")]
        return {one.pid for one in workers if any("libtorch" in part.path for part in one.memory_maps())}

    train_on_cluster([spec("new", action)])
    with keep_cluster():
        preload_training_workers(2)
        train_on_cluster([spec("near", detector), replace(spec("far", detector), seed=1)])
        before = workers_with_torch()
        train_on_cluster([spec("reused", action)])
        assert before and workers_with_torch() == before
    assert weights["reused"] == weights["new"]
