"""The executor on a real Ray cluster whose workers die, and the resources that the cluster is taken to have."""

import os
import time
from collections import Counter
from dataclasses import replace
from unittest.mock import patch

import pytest
import ray

from actorlab.core.errors import UserError
from actorlab.inference.batch import VideoResult
from actorlab.runtime.ray.cluster import ray_cluster
from actorlab.runtime.ray.executor import RayExecutor, TaskWorker, map_on_cluster, retry_lost_workers
from actorlab.runtime.ray.metrics_queue import MetricsQueue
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
def test_a_video_that_kills_its_worker_costs_no_other(private_cluster):
    class Batch:
        jobs = range(12)

        def run(self, number):
            return os._exit(1) if number == 7 else VideoResult()

    answers = sorted(predict_on_cluster(Batch()))
    assert [number for number, _ in answers] == list(range(12))
    assert [(number, "died twice" in result.fault) for number, result in answers if result.fault] == [(7, True)]
    everything = ray.remote(num_cpus=ray.cluster_resources()["CPU"])(lambda: "is free")
    assert ray.get(everything.remote(), timeout=60) == "is free"


@pytest.mark.slow
def test_a_job_that_kills_every_worker_or_is_a_mistake_ends_the_work(private_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("actorlab.runtime.ray.executor.MAX_DEATHS", 2)
    with pytest.raises(UserError, match="kept dying on the same videos"):
        list(map_on_cluster(work_that_dies(tmp_path, 99), [3]))
    assert len(list(tmp_path.iterdir())) == 2
    with pytest.raises(UserError, match=r"^A mistake\.$"):
        list(map_on_cluster(work_that_dies(tmp_path, 0), ["mistake"]))


@pytest.mark.slow
def test_each_task_ends_by_itself_and_only_a_lost_one_runs_again(private_cluster, tmp_path):
    work = work_that_dies(tmp_path, 1)
    task = ray.remote(max_retries=0)(lambda job: 1 / job if job == 0 else work(job))
    with RayExecutor([TaskWorker(task.remote) for _ in range(2)], retry_lost_workers(2)) as executor:
        outcomes = {outcome.job: outcome for outcome in executor.run([0, "mistake", 3, 4])}
    assert [outcomes[job].get() for job in (3, 4)] == [3, 4]
    assert isinstance(outcomes[0].error, ZeroDivisionError)
    assert repr(outcomes["mistake"].error) == "UserError('A mistake.')"


@pytest.mark.slow
def test_leaving_the_executor_stops_its_tasks(private_cluster):
    everything = ray.remote(num_cpus=ray.cluster_resources()["CPU"], max_retries=0)(lambda pause: time.sleep(pause))
    with RayExecutor([TaskWorker(everything.remote)], retry_lost_workers(1)) as executor:
        assert (next(executor.run([0, 3600])).job, executor.unfinished) == (0, 1)  # the second has been started
    ray.get(everything.remote(0), timeout=60)


@pytest.mark.slow
def test_metrics_queues_share_one_process_and_keep_apart(private_cluster):
    first, second = MetricsQueue(), MetricsQueue()
    first.report(1, {"loss": 2})
    second.report(1, {"loss": 3})
    replace(first, sender=7).report(2, {"loss": 1})
    assert first.actor is second.actor
    assert (first.drain(), first.drain()) == ([(0, 1, {"loss": 2}), (7, 2, {"loss": 1})], [])
    assert second.drain() == [(0, 1, {"loss": 3})]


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


def test_only_whole_workers_fit_on_a_node():
    nodes = [{"CPU": 6, "GPU": 2}, {"CPU": 3, "GPU": 2}, {"CPU": 64}]
    assert [fits(Resources(workers, True, 3), nodes) for workers in (3, 4)] == [True, False]


@pytest.mark.parametrize("value", ["8", "nodes=0,gpus=1,cores=4", "nodes=8,gpus=1"])
def test_what_an_autoscaler_may_add_must_be_clear(monkeypatch, value):
    monkeypatch.setenv("ACTORLAB_AUTOSCALE", value)
    with pytest.raises(UserError, match="Write ACTORLAB_AUTOSCALE as"):
        autoscaled_nodes()
