"""Folders with a small text file for each picture, in which each line is a class and a box."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from actorlab.core.errors import Problem
from actorlab.data.reading.documents import read_text

Line = tuple[int, int, list[float]]  # its number in the file, its class, and the numbers after that


def read_lines(path: Path, form: str, problems: list[Problem]) -> list[Line]:
    """An empty file is a picture with nobody on it. `form` describes a line, for the message about a bad one."""
    lines = []
    for number, text in enumerate(read_text(path).split("\n") if path.stat().st_size else (), 1):
        if not (cells := re.split(r"[\s,]+", text.partition("#")[0].strip()))[0]:
            continue
        try:
            label, *values = map(float, cells)
            if label < 0 or not label.is_integer() or len(values) < 4 or not math.isfinite(sum(values)):
                raise ValueError(text)
            lines.append((number, int(label), values))
        except ValueError:
            problems.append(bad_line(path, number, cells, form))
    return lines


def bad_line(path: Path, number: int, cells: Sequence[object], form: str) -> Problem:
    return Problem(str(path), number, " ".join(map(str, cells))[:80], "A line cannot be read", f"write {form}.")
