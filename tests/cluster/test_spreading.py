"""Sharing out jobs on a real Ray cluster, whose workers die; and what the cluster is taken to have."""

import os
import time
from collections import Counter
from unittest.mock import patch

import pytest
import ray

from actorlab.core.errors import UserError
from actorlab.runtime.ray.cluster import ray_cluster
from actorlab.runtime.ray.executor import map_on_cluster
from actorlab.runtime.ray.prediction import predict_on_cluster
from actorlab.runtime.ray.resources import Resources, autoscaled_nodes, fits, node_resources, require_resources


@pytest.fixture(scope="module")
def private_cluster(forking):
    with patch.dict(os.environ, forking), ray_cluster():
        yield


def work_that_dies(folder, deaths):
    """On job 3, that many times. The class is local, so that Ray sends it by value."""

    class Work:
        def reads(self, job):
            return []

        def __call__(self, job):
            if job == 3 and len(list(folder.iterdir())) < deaths:
                (folder / str(os.getpid())).touch()
                os._exit(1)
            if job == "mistake":
                raise UserError("A mistake.")
            return job

    return Work()


@pytest.mark.slow
def test_each_job_is_answered_once_though_a_worker_dies(private_cluster, tmp_path):
    assert Counter(map_on_cluster(work_that_dies(tmp_path, 1), range(30))) == Counter(range(30))
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.slow
def test_a_video_that_kills_its_worker_costs_no_other_of_its_block(private_cluster, monkeypatch):
    class Batch:
        jobs = range(12)

        def run(self, number):
            return os._exit(1) if number == 7 else None

    monkeypatch.setattr("actorlab.runtime.ray.prediction.BLOCKS_PER_WORKER", 1)
    answers = sorted(predict_on_cluster(Batch()))
    assert [number for number, _ in answers] == list(range(12))
    assert [(number, "died twice" in fault) for number, fault in answers if fault] == [(7, True)]
    everything = ray.remote(num_cpus=ray.cluster_resources()["CPU"])(lambda: "is free")
    assert ray.get(everything.remote(), timeout=60) == "is free"


@pytest.mark.slow
def test_a_job_that_kills_every_worker_or_is_a_mistake_ends_the_work(private_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("actorlab.runtime.ray.executor.MAX_DEATHS", 2)
    with pytest.raises(UserError, match="2 workers died on the same videos"):
        list(map_on_cluster(work_that_dies(tmp_path, 99), [3]))
    with pytest.raises(UserError, match=r"^A mistake\.$"):
        list(map_on_cluster(work_that_dies(tmp_path, 0), ["mistake"]))


@pytest.mark.slow
def test_nodes_that_never_come_are_not_waited_for_for_ever(private_cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("ACTORLAB_AUTOSCALE", "nodes=2,gpus=1,cores=4")
    monkeypatch.setenv("ACTORLAB_WAIT_MINUTES", "0.001")
    monkeypatch.setattr("actorlab.runtime.ray.resources.POLL_SECONDS", 0.1)
    assert node_resources() == [{"GPU": 1, "CPU": 4}] * 2
    with pytest.raises(UserError, match="has not had 1 x GPU"):
        list(map_on_cluster(work_that_dies(tmp_path, 0), [1, 2]))
    with require_resources(Resources(1, False, 1)):  # a busy node is not a missing one
        ray.get(ray.remote(num_cpus=ray.cluster_resources()["CPU"])(lambda: time.sleep(1)).remote())


def test_a_share_fits_only_whole_workers_on_a_node():
    nodes = [{"CPU": 6, "GPU": 2}, {"CPU": 3, "GPU": 2}, {"CPU": 64}]
    assert [fits(Resources(workers, True, 3), nodes) for workers in (3, 4)] == [True, False]


@pytest.mark.parametrize("told", ["8", "nodes=0,gpus=1,cores=4", "nodes=8,gpus=1"])
def test_what_an_autoscaler_may_add_must_be_clear(monkeypatch, told):
    monkeypatch.setenv("ACTORLAB_AUTOSCALE", told)
    with pytest.raises(UserError, match="Write ACTORLAB_AUTOSCALE as"):
        autoscaled_nodes()
