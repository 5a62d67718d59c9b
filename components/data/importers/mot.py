"""MOTChallenge's gt.txt, which HiEve's track 1 and CVAT's MOT export share: tracks, with no actions."""

import configparser
import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.components.data.importers.records import PERSON, REGION
from actorlab.components.data.labels import Labels, every_frame
from actorlab.components.data.reading.documents import read_text
from actorlab.components.data.reading.header import Column
from actorlab.components.data.reading.text_table import problems_at, read_table
from actorlab.components.data.shelf import Shelf
from actorlab.components.errors import Problem, UserError

COLUMNS = [
    Column("frame", ("frameid", "frameno")),
    Column("track", ("id", "trackid", "personid")),
    Column("left", ("x", "bbleft")),
    Column("top", ("y", "bbtop")),
    Column("width", ("w", "bbwidth")),
    Column("height", ("h", "bbheight")),
    Column("flag", ("conf", "confidence", "notignored"), optional=True, minor=True),
    Column("class", ("classid", "label"), optional=True, minor=True),
    Column("visibility", optional=True, minor=True),
    Column("z", optional=True, minor=True),
]
PEDESTRIAN = (1, 0, -1)
# People whom the benchmark does not score: on a vehicle, static, a distractor, a reflection, a crowd.
DISTRACTORS = (2, 7, 8, 12, 13)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sequence:
    name: str
    length: int = 0
    rate: float = 0
    size: tuple[int, int] = (0, 0)


def read(source: Path, shelf: Shelf) -> Labels:
    """`source` is one file, or a folder that is searched for gt.txt or else holds a file for each sequence."""
    files = (sorted(source.rglob("gt.txt")) or sorted(source.glob("*.txt"))) if source.is_dir() else [source]
    sequences = {path: _describe(path) for path in files if path.name != "labels.txt"}
    names = [sequence.name for sequence in sequences.values()]
    if not names or len(set(names)) < len(names):
        raise UserError(f"{source} should hold one gt.txt for each sequence, and has them for: {names}.")
    shelf.open_by_frame(names, {one.name: one.rate for one in sequences.values() if one.rate})

    tables, keyframes, problems = [], [], []
    for path, sequence in sequences.items():
        rows, faults = _read_boxes(path)
        keyframes.append(_keyframes(np.unique(rows.frame).astype(int), sequence, shelf))
        tables.append(_people_only(rows, path).assign(video=sequence.name, file=str(path)))
        problems += faults
    return Labels(
        pd.concat(tables),
        keyframes=pd.concat(keyframes),
        sizes={one.name: one.size for one in sequences.values() if all(one.size)},
        interval=1,
        problems=[*problems, *shelf.wrong_lengths({one.name: one.length for one in sequences.values()}, whole=True)],
    )


def _keyframes(labelled: np.ndarray, sequence: Sequence, shelf: Shelf) -> pd.DataFrame:
    """Where only every nth frame has boxes, the frames between are unlabelled, not empty."""
    frames = every_frame({sequence.name: sequence.length or labelled.max(initial=0) + 1}, shelf)
    stride = np.gcd.reduce(np.diff(labelled)) if len(labelled) > 2 else 1
    return frames[(frames.frame - labelled.min(initial=2**31)) % stride == 0]


def _describe(path: Path) -> Sequence:
    """From seqinfo.ini, beside the file or above its gt/ folder. Without one, the file or folder names the video."""
    folder = path.absolute().parent
    home = folder.parent if folder.name == "gt" else folder
    name = home.name if path.stem == "gt" else path.stem
    info = next((place / "seqinfo.ini" for place in (folder, home) if (place / "seqinfo.ini").is_file()), None)
    if info is None:
        return Sequence(name)
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=(";", "#"))
    try:
        parser.read_string(read_text(info), str(info))
        fields = {key: value.strip("\"'") for section in parser.values() for key, value in section.items() if value}
        length, width, height = (int(fields.get(key, 0)) for key in ("seqlength", "imwidth", "imheight"))
        return Sequence(fields.get("name", name), length, float(fields.get("framerate", 0)), (width, height))
    except (configparser.Error, ValueError) as error:
        raise UserError(f"Cannot read {info}: {error}") from error


def _read_boxes(path: Path) -> tuple[pd.DataFrame, list[Problem]]:
    rows, problems = read_table(path, COLUMNS)
    numbers = rows[["frame", "track"]]
    whole = ((numbers % 1 == 0) & (numbers.abs() < 2**31)).all(axis=1)
    fix = "write rows of frame,id,left,top,width,height."
    problems += problems_at(path, rows[~whole], ["frame", "track"], "A frame or id is not a whole number", fix)
    rows = rows[whole]
    from_zero = (rows.frame == 0).any()
    if from_zero:
        log.info("%s has a frame 0, so its frames are counted from 0.", path)
    corners = {"x1": rows.left, "y1": rows.top, "x2": rows.left + rows.width, "y2": rows.top + rows.height}
    return rows.assign(frame=rows.frame - (not from_zero), track=rows.track.where(rows.track >= 0), **corners), problems


def _people_only(rows: pd.DataFrame, path: Path) -> pd.DataFrame:
    """With ten columns, the last three are a position in the world and not a class."""
    kind = rows["class"].where(rows.z.isna()).fillna(-1)
    people, distractors = list(PEDESTRIAN), list(DISTRACTORS)
    if (listing := path.with_name("labels.txt")).is_file():
        names = [name for name in map(str.strip, read_text(listing).splitlines()) if name]
        people = [-1, *(number for number, name in enumerate(names, 1) if PERSON.fullmatch(name))]
        distractors = [number for number, name in enumerate(names, 1) if REGION.fullmatch(name)]
        if len(people) == 1:
            raise UserError(f"None of the classes in {listing} is called person or pedestrian. Rename those that are.")
    kept = kind.isin(people + distractors)
    if not kept.all():
        log.warning("Left out %d boxes of %s whose class is not a person.", (~kept).sum(), path)
    return rows.assign(ignore=(rows.flag == 0) | kind.isin(distractors))[kept]
