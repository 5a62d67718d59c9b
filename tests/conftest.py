import logging
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from hypothesis import settings

from actorlab.cli.main import main
from actorlab.data.sample import generate_sample
from actorlab.video.media import Media
from actorlab.video.store import StoredVideo, StoreSettings, ingest

pytest_plugins = ["workspaces"]

# Tests compare weights bit for bit and count cores, so they run on the CPU wherever they are.
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Nor do they touch the cluster or the storage that this shell is set up for.
for address in ("RAY_ADDRESS", "MLFLOW_TRACKING_URI", "ACTORLAB_STORAGE", "ACTORLAB_AUTOSCALE"):
    os.environ.pop(address, None)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# So that neither process is left with a long group when the other has finished.
LONGEST_FIRST = (
    "test_cluster",
    "demo",
    "test_training_faults",
    "test_ways_in",
    "test_two_workers",
    "test_pipeline",
    "test_onnx",
    "test_sweep",
    "test_ensemble",
    "test_two_stages",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "shared" in item.fixturenames:
            item.add_marker("slow")
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
    items.sort(key=lambda item: (*LONGEST_FIRST, group_of(item)).index(group_of(item)))


def group_of(item):
    """Tests that share a costly fixture run in one process. The demo is one of those that need the wheel."""
    return "demo" if "wheel" in item.fixturenames else item.path.stem


@pytest.fixture(scope="session")
def shared():
    """The folder of real data, which is not part of the repository."""
    if "ACTORLAB_TEST_DATA" not in os.environ:
        pytest.skip("ACTORLAB_TEST_DATA does not name the folder of real data")
    return Path(os.environ["ACTORLAB_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def small_sample(tmp_path_factory):
    """A dataset folder with a few of the sample's videos. Tests must not change it."""
    folder = tmp_path_factory.mktemp("sample")
    generate_sample(folder, train_videos=6, test_videos=2)
    return folder


@pytest.fixture(scope="session")
def prepared(small_sample, tmp_path_factory):
    from tiny import stored_sample  # here, as DeepSpeed must not be imported before the GPUs are hidden

    return stored_sample(small_sample, tmp_path_factory.mktemp("store"))


@pytest.fixture(scope="session")
def process_group(tmp_path_factory):
    """Lets the training loop run in this process, as the only worker."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo"}.items():
            patch.setenv(name, value)
        dist.init_process_group("gloo", (tmp_path_factory.mktemp("group") / "file").as_uri(), rank=0, world_size=1)
        yield
        dist.destroy_process_group()


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `actorlab ...` in this process."""

    def command(*arguments):
        monkeypatch.setattr("sys.argv", ["actorlab", *map(str, arguments)])
        monkeypatch.setattr(logging.getLogger("actorlab"), "handlers", [])
        with pytest.raises(SystemExit) as stopped:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stopped.value.code, out=out, err=err)

    return command


@pytest.fixture
def store(tmp_path):
    """Ingests a video and opens it."""

    def store(path, **settings):
        entry = tmp_path / "store" / getattr(path, "path", path).stem
        ingest(path if isinstance(path, Media) else Media(path), entry, StoreSettings(**settings))
        return StoredVideo(entry)

    return store
