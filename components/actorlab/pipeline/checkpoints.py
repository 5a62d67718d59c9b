"""The checkpoints of a training or a sweep that has not ended. One process at a time may resume from them."""

import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from actorlab.core.errors import UserError
from actorlab.core.paths import RemotePath, StoragePath, remove_tree, staged_write
from actorlab.core.section import fingerprint
from actorlab.pipeline.version1 import CODE_VERSION
from actorlab.runtime.workspace import Workspace
from actorlab.training.settings import LATEST_CHECKPOINT

ALREADY_RUNNING = "The same training or sweep is already running."

log = logging.getLogger(__name__)


@contextmanager
def claim_checkpoints(workspace: Workspace, key: str, version1_key: str | None) -> Iterator[StoragePath]:
    """Yield the folder of the training with this key, which is kept until that training ends without an error."""
    folder = workspace.cache / "checkpoints" / key
    if version1_key:
        old = workspace.cache / "checkpoints" / fingerprint(version1_key, CODE_VERSION)
        if next(old.files(), None) if isinstance(old, RemotePath) else old.exists():
            folder = old
    with _claimed(workspace.cache / "locks" / folder.name):
        if (folder / LATEST_CHECKPOINT).exists():
            log.info("Resuming from the checkpoint in %s.", folder)
        yield folder
        remove_tree(folder)


def attempt_id(checkpoints: StoragePath) -> str:
    """Return an id that a training keeps from its first start to its end, however often it is resumed."""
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
