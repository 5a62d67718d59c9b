"""Finding the files that labels name."""

import os
from collections import defaultdict
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path, PurePosixPath

from actorlab.components.errors import Problem, refuse_if_any

EXTENSIONS = frozenset(
    {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ts", ".webm", ".wmv"}
)


def bare_name(name: str) -> str:
    """A video's name with forward slashes and no extension."""
    path = PurePosixPath(name.replace("\\", "/"))
    return str(path.with_suffix("") if path.suffix.lower() in EXTENSIONS else path)


def find_videos(names: Iterable[str], folder: Path) -> dict[str, Path]:
    """The file under `folder` for each name: of those called so, the one whose folders agree best."""
    by_stem: dict[str, list[Path]] = defaultdict(list)
    for parent, _, files in os.walk(folder, followlinks=True):
        for path in (Path(parent, file) for file in sorted(files)):
            if path.suffix.lower() in EXTENSIONS:
                by_stem[path.stem].append(path)

    found, problems = {}, []
    for name in names:
        parts = bare_name(name).split("/")
        agreement = {path: _shared_folders(parts[:-1], path.parent) for path in by_stem[parts[-1]]}
        best = [path for path, shared in agreement.items() if shared == max(agreement.values())]
        if len(best) == 1:
            found[name] = best[0]
        elif best:
            choices = f"{name} could be {' or '.join(map(str, best))}"
            problems.append(Problem(str(folder), None, choices, "Several files fit one video", "keep one of them."))
        else:
            fix = "point --videos at the folder that holds them; subfolders are searched."
            problems.append(Problem(str(folder), None, name, "No file for a labelled video", fix))
    refuse_if_any(problems, "Some labelled videos were not found.")
    return found


def _shared_folders(named: list[str], folder: Path) -> int:
    pairs = zip(reversed(named), reversed(folder.parts), strict=False)
    return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
