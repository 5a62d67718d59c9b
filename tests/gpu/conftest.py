"""`make test-gpu`. These tests fail without a GPU, and download nothing."""

import os

import pytest
import torch
import torch.distributed as dist
from tiny import stored_sample

from actorlab.data.sample import generate_sample

for address in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "ACTORLAB_STORAGE", "ACTORLAB_AUTOSCALE"):
    os.environ.pop(address, None)


def pytest_sessionstart():
    if not torch.cuda.is_available():
        pytest.exit("torch can use no GPU here.", returncode=1)


@pytest.fixture(scope="session")
def small_sample(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sample")
    generate_sample(folder, train_videos=6, test_videos=2)
    return folder


@pytest.fixture(scope="session")
def prepared(small_sample, tmp_path_factory):
    return stored_sample(small_sample, tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="module")
def process_group():
    """Lets the training loop run in this process, as the only worker."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "NCCL_SOCKET_IFNAME": "lo"}.items():
            patch.setenv(name, value)
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        yield
        dist.destroy_process_group()
