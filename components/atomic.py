"""Files and folders that appear whole or not at all."""

import errno
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a place to build a file or folder, which takes the place of `path` if nothing goes wrong."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as scratch:
        draft = Path(scratch) / path.name
        yield draft
        while not _renamed(draft, path):  # another process may be putting its own there
            with suppress(FileNotFoundError):
                path.replace(tempfile.mkdtemp(dir=scratch))  # moved aside whole, so that no reader finds a part of it


def _renamed(draft: Path, path: Path) -> bool:
    try:
        draft.replace(path)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True
