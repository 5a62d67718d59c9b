"""The file that says which videos share a source, and so must share a side of a split."""

import csv
import io
from collections.abc import Collection
from pathlib import Path

from actorlab.core.errors import Problem, refuse_if_any
from actorlab.data.reading.dialect import SEPARATORS
from actorlab.data.reading.documents import read_text
from actorlab.data.video_files import bare_name


def read_groups(path: Path, videos: Collection[str]) -> dict[str, str]:
    """Each video's group, from a table of `video,group`. Rows about anything else are passed over."""
    text = read_text(path)
    wanted = {bare_name(video): video for video in videos}
    rows = max((_rows_about(wanted, text, separator) for separator in SEPARATORS), key=len)

    groups: dict[str, str] = {}
    problems = []
    for line, video, group in rows:
        if groups.setdefault(video, group) != group:
            found = f"{video} is in {groups[video]} and in {group}"
            problems.append(Problem(str(path), line, found, "A video has two groups", "keep one row for it."))
    fix = "add a `video,group` row for each, naming the video as the labels do."
    problems += [
        Problem(str(path), None, video, "A video has no group", fix) for video in videos if video not in groups
    ]
    refuse_if_any(problems, "The file of groups does not fit the labels.")
    return groups


def _rows_about(wanted: dict[str, str], text: str, separator: str) -> list[tuple[int, str, str]]:
    """(line, video, group), if the cells are divided by this separator."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    columns, rows = (0, 1), []
    for raw in reader:
        cells = [cell.strip() for cell in raw]
        titles = [cell.lower() for cell in cells]
        if "video" in titles and "group" in titles:
            columns = titles.index("video"), titles.index("group")
        elif len(cells) > max(columns):
            name, group = bare_name(cells[columns[0]]), cells[columns[1]]
            if name in wanted and group:
                rows.append((reader.line_num, wanted[name], group))
    return rows
