"""Finding the files that labels name."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import takewhile
from pathlib import Path, PurePosixPath

from actorlab.video.media import COMMON_VIDEO_EXTENSIONS, IMAGE_EXTENSIONS, VIDEO_EXTENSIONS, is_image

# What MOTChallenge calls the folder of a sequence's frames.
FRAMES_FOLDER = "img1"
FileIndex = dict[str, list[tuple[Path, Path]]]  # from a bare name to each such file, and the folder around it


def bare_name(name: str) -> str:
    """A video's name with forward slashes, no extension, and accents spelled one way (macOS has another)."""
    path = PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/"))
    return str(path.with_suffix("") if path.suffix.lower() in VIDEO_EXTENSIONS | IMAGE_EXTENSIONS else path)


def index_files(folder: Path, stills: bool, avoid: Path) -> FileIndex:
    """The images under `folder`, or else its videos and folders of frames."""
    by_name: FileIndex = defaultdict(list)
    for path, known_as in _walk(folder, stills, avoid.resolve()):
        by_name[bare_name(known_as.name)].append((path, known_as.parent))
    return by_name


def find_candidates(names: Collection[str], by_name: FileIndex) -> dict[str, list[Path]]:
    """For each name, the files that are called so and lie in the folders that agree best with it."""
    wanted = {name: PurePosixPath(bare_name(name)) for name in names}
    named_folders = {name.parent.name for name in wanted.values()} - {""}
    present = {parent.name for options in by_name.values() for _, parent in options} - {""}
    return {name: _best(parts, by_name[parts.name], named_folders, present) for name, parts in wanted.items()}


def _walk(folder: Path, stills: bool, avoid: Path) -> Iterator[tuple[Path, Path]]:
    """Each image, or each video and folder of frames, and the path that names it."""
    for parent, subfolders, files in os.walk(folder, followlinks=True):
        subfolders[:] = sorted(name for name in subfolders if name[0] != "." and Path(parent, name).resolve() != avoid)
        here, paths = Path(parent), [Path(parent, file) for file in sorted(files)]
        if stills:
            yield from ((path, path) for path in paths if is_image(path))
            continue
        yield from ((path, path) for path in paths if path.suffix.lower() in VIDEO_EXTENSIONS)
        if any(map(is_image, paths)):
            yield here, here.absolute().parent if here.name == FRAMES_FOLDER else here.absolute()


def _best(
    name: PurePosixPath, options: list[tuple[Path, Path]], named_folders: set[str], present: set[str]
) -> list[Path]:
    """A video file beats the frames that were dumped from it, and a common format beats a recorder's own."""
    merit = {}
    for path, parent in options:
        pairs = zip(reversed(name.parent.parts), reversed(parent.parts), strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        # sit/01.mp4 never stands in for run/01, if the labels know of sit/ or the disk has run/.
        if shared or not (parent.name in named_folders or name.parent.name in present):
            suffix = path.suffix.lower()
            merit[path] = shared, suffix in VIDEO_EXTENSIONS, suffix in COMMON_VIDEO_EXTENSIONS
    return [path for path, points in merit.items() if points == max(merit.values())]
