"""Finds the label files in what the user names: one file, a zip, or a folder of files and zips."""

import os
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath

from actorlab.core.atomic import scratch_folder
from actorlab.core.errors import UserError
from actorlab.data.reading.documents import TABLE_LIMIT, require_size

SUFFIXES = {".csv", ".tsv", ".txt", ".xml", ".json", ".odgt", ".pkl", ".pickle", ".mat"}
SUFFIXES |= {".ini", ".names", ".pbtxt", ".yaml", ".yml", ".zip"}
ZIP_DEPTH = 2  # a zip of zipped exports


@dataclass(frozen=True)
class LabelFiles:
    """The files of one import. `relative` has each file's path from `source`, where a zip counts as a folder."""

    source: Path
    relative: dict[Path, PurePosixPath]

    def find(self, *suffixes: str) -> list[Path]:
        """Return the files with one of these suffixes, in order. A file that the user named may have any suffix."""
        found = [path for path in self.relative if path == self.source or path.suffix.lower() in suffixes]
        if not found:
            raise UserError(f"{self.source} holds no {' or '.join(suffixes)} file. Check the path and the format.")
        return found

    def single_file(self, *suffixes: str) -> Path | None:
        """Return the file beside the labels that has one of these suffixes, if there is exactly one."""
        found = [path for path in self.relative if path != self.source and path.suffix.lower() in suffixes]
        return found[0] if len(found) == 1 else None

    def enclosing_names(self, path: Path) -> list[str]:
        """Return a file's name, and then that of each folder or zip around it, out to the parent of `source`."""
        parts = [*self._outer_names, *self.relative[path].parts]
        folders = [re.sub(r"\.zip$", "", part, flags=re.IGNORECASE) for part in parts[:-1]]
        return [path.stem, *reversed(folders)]

    @cached_property
    def _outer_names(self) -> tuple[str, ...]:
        """The names of `source` and of its folder. MOTChallenge's SEQUENCE/gt/gt.txt counts as one name."""
        parts = Path(os.path.normpath(self.source.absolute())).parts
        own = 1 + sum(Path(part).stem == "gt" for part in parts[-2:])
        return parts[-own - 1 :]


@contextmanager
def open_label_files(source: Path, avoid: Collection[Path] = ()) -> Iterator[LabelFiles]:
    """List the label files under `source`, except those in `avoid`.

    Zips are unpacked to a temporary folder. A `UserError` from inside the block is reworded to name the path in the
    zip.
    """
    with scratch_folder() as scratch:
        try:
            found = _walk(source, PurePosixPath(), scratch, {path.resolve() for path in avoid}, ZIP_DEPTH)
            yield LabelFiles(source, dict(found))
        except UserError as error:
            if str(scratch) not in str(error):
                raise
            raise UserError(str(error).replace(str(scratch), "")) from error


def _walk(
    path: Path, relative: PurePosixPath, scratch: Path, avoid: set[Path], depth: int
) -> Iterator[tuple[Path, PurePosixPath]]:
    if path.is_dir():
        for child in sorted(path.iterdir()):
            hidden = child.name.startswith(".") or child.name == "__MACOSX"
            unpacked_already = child.suffix.lower() == ".zip" and child.with_suffix("").is_dir()
            wanted = child.suffix.lower() in SUFFIXES or child.is_dir()
            if wanted and not hidden and not unpacked_already and child.resolve() not in avoid:
                yield from _walk(child, relative / child.name, scratch, avoid, depth)
    elif path.suffix.lower() != ".zip":
        yield path, relative
    elif depth:
        # Below `scratch`, the folder has the zip's own path, which is what remains when a message drops `scratch`.
        folder = scratch.joinpath(*path.parent.resolve().parts[1:], path.name)
        _unpack(path, folder)
        yield from _walk(folder, relative, scratch, avoid, depth - 1)


def _unpack(path: Path, folder: Path) -> None:
    """Extract the label files, and leave pictures and videos in the zip."""
    try:
        with zipfile.ZipFile(path) as archive:
            for entry in archive.infolist():
                if re.search(r"^[/\\]|^\w:|(^|[/\\])\.\.([/\\]|$)", entry.filename):
                    raise UserError(f"{path} has an entry that escapes its folder: {entry.filename}. Export it again.")
                entry.filename = entry.filename.replace("\\", "/")  # as Windows PowerShell writes them
            wanted = [entry for entry in archive.infolist() if PurePosixPath(entry.filename).suffix.lower() in SUFFIXES]
            require_size(f"{path}, when unpacked,", TABLE_LIMIT, sum(entry.file_size for entry in wanted) or 1)
            folder.mkdir(parents=True, exist_ok=True)
            archive.extractall(folder, wanted)
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, OSError) as error:
        raise UserError(f"Cannot read {path} as a zip: {error}") from error
