"""The checkpoints of a training or a sweep that has not ended. One process at a time may go on with them."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from actorlab.core.errors import UserError
from actorlab.core.paths import StoragePath, remove_tree, staged_write
from actorlab.core.section import fingerprint
from actorlab.runtime.layout import code_version
from actorlab.runtime.workspace import Workspace
from actorlab.training.settings import LATEST_CHECKPOINT

ALREADY_RUNNING = "The very same training or sweep is already running."

log = logging.getLogger(__name__)


@contextmanager
def checkpoints_of(workspace: Workspace, key: str) -> Iterator[StoragePath]:
    """A folder that only the same key and code come back to, until the training ends well."""
    folder = workspace.kept / "checkpoints" / fingerprint(key, code_version())
    with _claimed(workspace.kept / "locks" / folder.name):
        if (folder / LATEST_CHECKPOINT).exists():
            log.info("Going on from the checkpoint in %s.", folder)
        yield folder
        remove_tree(folder)


def attempt(checkpoints: StoragePath) -> str:
    """Names one training from its first start to its end, however often it is picked up in between."""
    place = checkpoints / "attempt.txt"
    if not place.exists():
        with staged_write(place) as draft:
            draft.write_text(uuid.uuid4().hex)
    return place.read_bytes().decode()


@contextmanager
def _claimed(lock: StoragePath) -> Iterator[None]:
    if isinstance(lock, Path):
        try:
            held = FileLock(lock).acquire(blocking=False)
        except Timeout:
            raise UserError(ALREADY_RUNNING) from None
        with held:
            yield
    else:
        # Here, so that a laptop does not wait for boto3.
        from actorlab.runtime.storage.lease import hold_lease
        from actorlab.runtime.storage.s3 import S3Path

        assert isinstance(lock, S3Path)
        with hold_lease(lock, ALREADY_RUNNING):
            yield
