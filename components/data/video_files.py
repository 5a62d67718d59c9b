"""Finding the files that labels name."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import takewhile
from pathlib import Path, PurePosixPath

from actorlab.components.errors import Problem, refuse_if_any

EXTENSIONS = frozenset(
    {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv"}
)


def bare_name(name: str) -> str:
    """A video's name with forward slashes, no extension, and accents spelled one way (macOS has another)."""
    path = PurePosixPath(unicodedata.normalize("NFC", name).replace("\\", "/"))
    return str(path.with_suffix("") if path.suffix.lower() in EXTENSIONS else path)


def find_videos(names: Collection[str], folder: Path) -> dict[str, Path]:
    """The file under `folder` for each name: of those called so, the one whose folders agree best."""
    by_stem: dict[str, list[Path]] = defaultdict(list)
    for parent, _, files in os.walk(folder, followlinks=True):
        for file in sorted(files):
            if Path(file).suffix.lower() in EXTENSIONS:
                by_stem[bare_name(file)].append(Path(parent, file))
    named_folders = {PurePosixPath(bare_name(name)).parent.name for name in names} - {""}
    candidates = {name: _best_files(PurePosixPath(bare_name(name)), by_stem, named_folders) for name in names}
    claims = Counter(path for paths in candidates.values() for path in paths)

    problems = []
    for name, paths in candidates.items():
        if not paths:
            fix = "point --videos at the folder that holds them; subfolders are searched."
            problems.append(Problem(str(folder), None, name, "No file for a labelled video", fix))
        elif len(paths) > 1 or claims[paths[0]] > 1:
            found = f"{name} could be {' or '.join(map(str, paths))}"
            fix = "keep one file for each video, in the folders that its name gives."
            problems.append(Problem(str(folder), None, found, "Names and files do not pair up", fix))
    refuse_if_any(problems, "Some labelled videos were not found.")
    return {name: paths[0] for name, paths in candidates.items()}


def _best_files(name: PurePosixPath, by_stem: dict[str, list[Path]], named_folders: set[str]) -> list[Path]:
    agreement = {}
    for path in by_stem[name.name]:
        pairs = zip(reversed(name.parent.parts), reversed(path.parent.parts), strict=False)
        shared = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
        if shared or path.parent.name not in named_folders:  # sit/01.mp4 never stands in for run/01
            agreement[path] = shared
    return [path for path, shared in agreement.items() if shared == max(agreement.values())]
