"""What Ray's workers are set up with for a GPU's sake, checked without one."""

import os
from contextlib import suppress

import psutil
import pytest
import ray
import torch
import torch.distributed as dist
from tiny import action_task

from actorlab.runtime.ray.cluster import ray_cluster
from actorlab.runtime.ray.resources import Resources
from actorlab.runtime.ray.sweep import run_on_worker
from actorlab.runtime.ray.training import TrainingJob, train_with_restarts
from actorlab.runtime.ray.worker_group import run_worker_group
from actorlab.runtime.retry import MAX_OUTAGE_SECONDS
from actorlab.training.engine import deepspeed_engine
from actorlab.training.hardware import Hardware
from actorlab.training.sampling import Sampler

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def cluster_that_lists_a_gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES")
        patch.setenv("RAY_OVERRIDE_RESOURCES", '{"GPU": 1}')
        with ray_cluster(gpus=True):
            assert ray.cluster_resources()["GPU"] == 1
            yield


def test_a_trials_work_on_a_gpu_leaves_no_process_to_hold_its_memory():
    resources = Resources(workers=2, gpu=True, cores=1)
    assert run_on_worker(resources, os.getpid) != run_on_worker(resources, os.getpid)


def test_a_lone_worker_on_a_gpu_ends_with_its_training(tmp_path, monkeypatch):
    monkeypatch.setattr("actorlab.runtime.ray.training.train_in_this_worker", lambda job: os.getpid())
    worker = train_with_restarts(TrainingJob(None, None, 0, tmp_path, Resources(1, True, 1), True, None))
    with suppress(psutil.NoSuchProcess):
        psutil.Process(worker).wait(timeout=60)


def test_deepspeed_waits_for_a_worker_that_is_waiting_for_s3(prepared):
    task, settings = action_task(prepared)

    def seconds_waited(config):
        cpu = Hardware(torch.device("cpu"), bf16=False, loaders=0)
        with deepspeed_engine(
            task.build_model(), task.lr_scale, settings, Sampler(task.pool, 1, 1, 1, 0), cpu
        ) as engine:
            groups = dist.group.WORLD, engine.data_parallel_group, engine.seq_data_parallel_group
        return min(group._get_backend(cpu.device).options._timeout.total_seconds() for group in groups)

    assert run_worker_group(seconds_waited, {}, Resources(1, False, 1), private=True) > MAX_OUTAGE_SECONDS
