"""One video's rows of the CSV files. They have no header, as the videos' parts are joined later."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from actorlab.core.spreadsheet import as_text
from actorlab.data.exporters.ava import spelled_time, video_names
from actorlab.inference.moments import Moment
from actorlab.inference.segments import Segment, Segmenter

Writer = Callable[[Moment], None]


@contextmanager
def predictions(path: Path, video: str, classes: Sequence[str]) -> Iterator[Writer]:
    name, *actions = _cells(as_text(pd.Series([video, *classes])))
    with path.open("w", encoding="utf-8", newline="") as file:

        def write(moment: Moment) -> None:
            for box, track, scores in _people(moment):
                start = f"{name},{moment.seconds:.12g},{box}"
                file.writelines(
                    f"{start},{action},{score:.9g},{track}\n" for action, score in zip(actions, scores, strict=True)
                )

        yield write


@contextmanager
def ava(path: Path, video: str, ids: Sequence[int], time_offset: float) -> Iterator[Writer]:
    (name,) = _cells(video_names(pd.Series([video])))
    with path.open("w", encoding="utf-8", newline="") as file:

        def write(moment: Moment) -> None:
            for box, _, scores in _people(moment):
                start = f"{name},{spelled_time(moment.seconds + time_offset)},{box}"
                file.writelines(f"{start},{number},{score:.9g}\n" for number, score in zip(ids, scores, strict=True))

        yield write


@contextmanager
def segments(path: Path, video: str, classes: Sequence[str]) -> Iterator[Writer]:
    name, *actions = _cells(as_text(pd.Series([video, *classes])))
    segmenter = Segmenter(actions)
    with path.open("w", encoding="utf-8", newline="") as file:

        def write(ended: list[Segment]) -> None:
            for track, action, start, end, score in ended:
                file.write(f"{name},{track},{action},{start:.12g},{end:.12g},{score:.6g}\n")

        yield lambda moment: write(segmenter.add(moment))
        write(segmenter.finish())


def _people(moment: Moment) -> Iterator[tuple[str, int, list[float]]]:
    boxes = (",".join(f"{edge:.9g}" for edge in box) for box in moment.boxes.tolist())
    return zip(boxes, moment.tracks.tolist(), moment.scores.tolist(), strict=True)


def _cells(names: pd.Series) -> Iterator[str]:
    """Quoted once, for the millions of rows that repeat them."""
    for name in names:
        csv.writer(cell := io.StringIO()).writerow([name])
        yield cell.getvalue().removesuffix("\r\n")
