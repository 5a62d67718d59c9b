import pytest
from tiny import ROOT

from actorlab.data.dataset import Dataset
from actorlab.data.sample import generate_sample
from actorlab.pipeline.scaffold import create_workspace
from actorlab.runtime.dvc.data import DataVersion, track_data, tracked_hash


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("workspace")
    create_workspace(root, "sample")
    generate_sample(root / "data")
    return root


def test_it_is_the_data_that_the_checkout_tracks(root):
    track_data(root)
    assert tracked_hash(root) == tracked_hash(ROOT) == DataVersion.of(root).hash


def test_waving_is_rare(root):
    counts = Dataset.load(root / "data").class_counts()
    assert 0 < 2.5 * counts.pop("wave") < min(counts.values())
