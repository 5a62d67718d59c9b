"""The checkpoints of a training or a sweep that has not ended. One process at a time may go on with them."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from actorlab.core.errors import UserError
from actorlab.core.places import Place, remove, writing
from actorlab.core.section import fingerprint
from actorlab.runtime.versioning import code_version
from actorlab.runtime.workspace import Workspace
from actorlab.training.settings import LATEST_CHECKPOINT

ALREADY_RUNNING = "The very same training or sweep is already running."

log = logging.getLogger(__name__)


@contextmanager
def checkpoints_of(workspace: Workspace, key: str) -> Iterator[Place]:
    """A folder that only the same key and code come back to, until the training ends well."""
    folder = workspace.kept / "checkpoints" / fingerprint(key, code_version())
    with _claimed(workspace.kept / "locks" / folder.name):
        if (folder / LATEST_CHECKPOINT).exists():
            log.info("Going on from the checkpoint in %s.", folder)
        yield folder
        remove(folder)


def attempt(checkpoints: Place) -> str:
    """Names one training from its first start to its end, however often it is picked up in between."""
    place = checkpoints / "attempt.txt"
    if not place.exists():
        with writing(place) as draft:
            draft.write_text(uuid.uuid4().hex)
    return place.read_bytes().decode()


@contextmanager
def _claimed(lock: Place) -> Iterator[None]:
    if isinstance(lock, Path):
        try:
            held = FileLock(lock).acquire(blocking=False)
        except Timeout:
            raise UserError(ALREADY_RUNNING) from None
        with held:
            yield
    else:
        # Here, so that a laptop does not wait for boto3.
        from actorlab.runtime.storage.lease import leased
        from actorlab.runtime.storage.s3 import S3Place

        assert isinstance(lock, S3Place)
        with leased(lock, ALREADY_RUNNING):
            yield
