import os
from pathlib import Path

import pytest
from hypothesis import settings

from actorlab.components.video.ingest import StoreSettings, ingest
from actorlab.components.video.reader import StoredVideo

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of real data, which is not part of the repository."""
    if "ACTORLAB_TEST_DATA" not in os.environ:
        pytest.skip("ACTORLAB_TEST_DATA does not name the folder of real data")
    return Path(os.environ["ACTORLAB_TEST_DATA"]).resolve()


@pytest.fixture
def store(tmp_path):
    """Ingests a video and opens it."""

    def store(path, **settings):
        entry = tmp_path / "store" / path.stem
        ingest(path, entry, StoreSettings(**settings))
        return StoredVideo(entry)

    return store
