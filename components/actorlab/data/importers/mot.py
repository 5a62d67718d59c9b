"""Imports MOTChallenge's gt.txt, which HiEve's track 1 and CVAT's MOT export also use."""

import configparser
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.core.errors import Problem, UserError
from actorlab.data.importing.labels import ParsedLabels, every_frame
from actorlab.data.importing.roles import LabelOptions, LabelRoles, choose_roles
from actorlab.data.importing.video_index import VideoIndex
from actorlab.data.reading.archives import LabelFiles
from actorlab.data.reading.columns import ANY_LAYOUT, CORNER_AND_SIZE, FRAME, Column, box_columns, with_corners
from actorlab.data.reading.documents import read_text
from actorlab.data.reading.text_table import normalize_class_ids, problems_at, read_header, read_table

TRACK = Column("track", ("trackid", "personid", "objectid", "id"))
EXTRAS = [
    Column("flag", ("notignored", "conf", "confidence"), optional=True, dispensable=True),
    Column(
        "class",
        ("classid", "classname", "cls", "label", "category", "type", "kind", "action"),
        text=True,
        optional=True,
        dispensable=True,
    ),
    Column("visibility", optional=True, dispensable=True),
    Column("z", optional=True, dispensable=True),
]
NO_CLASS = "-1"
PEDESTRIAN = ("1", "0", NO_CLASS)
# People whom the benchmark does not score: on a vehicle, static, a distractor, a reflection, a crowd.
DISTRACTORS = ("2", "7", "8", "12", "13")
CORNERS_ADVICE = (
    "Import with `--columns frame,id,x1,y1,x2,y2` if they are corners, or else `--columns frame,id,x,y,w,h`."
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _SequenceInfo:
    name: str
    length: int = 0
    rate: float = 0
    size: tuple[int, int] = (0, 0)


def read(
    files: LabelFiles,
    video_index: VideoIndex,
    options: LabelOptions,
    first_frame: int | None = None,
    columns: Sequence[str] = (),
) -> ParsedLabels:
    """Read the sequences. A folder is searched for gt.txt, or else holds a text file for each sequence."""
    texts = [path for path in files.find(".txt") if path.name != "labels.txt"]
    paths = [path for path in texts if path.name == "gt.txt"] or texts
    sequences = {path: _sequence_info(path, files, video_index) for path in paths}
    names = [sequence.name for sequence in sequences.values()]
    if not names or len(set(names)) < len(names):
        raise UserError(f"{files.source} should hold one gt.txt for each sequence, but has them for: {names}.")
    video_index.open_by_frame(names, {one.name: one.rate for one in sequences.values() if one.rate})

    tables, keyframes, problems = [], [], []
    listed: dict[str, int] = {}
    for path, sequence in sequences.items():
        rows, row_problems = _read_boxes(path, columns)
        first = int(not (rows.frame == 0).any()) if first_frame is None else first_frame
        if not first and first_frame is None:
            log.info("%s has a frame 0, so its frames are counted from 0.", sequence.name)
        class_names = _class_names(path)
        listed |= dict.fromkeys(class_names.values(), 0)
        rows = rows.assign(frame=rows.frame - first, label=rows.label.replace(class_names))
        keyframes.append(_keyframes(np.unique(rows.frame).astype(int), sequence, video_index))
        tables.append(rows.assign(video=sequence.name, file=str(path)))
        problems += row_problems

    rows = pd.concat(tables, ignore_index=True)
    from_zero = bool(((rows.label == "0") & (rows.flag != 0)).any())
    roles = _roles(listed | rows.label.value_counts(sort=False).to_dict(), from_zero, options, files.source)
    rows = rows[rows.label.isin(roles.people + roles.regions)]
    rows = rows.assign(ignore=(rows.flag == 0) | rows.label.isin(roles.regions))
    return ParsedLabels(
        rows.assign(actions=rows.label.astype(object).map(roles.actions_of)) if roles.classes else rows,
        keyframes=pd.concat(keyframes),
        classes=dict.fromkeys(roles.classes),
        exclusive=True,
        sizes={one.name: one.size for one in sequences.values() if all(one.size)},
        interval=1,
        problems=[
            *problems,
            *video_index.length_problems({one.name: one.length for one in sequences.values()}, whole=True),
        ],
        first_frame=first,
        signed_sizes="w" in rows,
        corners_advice=CORNERS_ADVICE if "left" in rows and not columns else "",
    )


def _roles(counts: dict[str, int], from_zero: bool, options: LabelOptions, source: Path) -> LabelRoles:
    """Choose the labels' roles.

    Bare ids mean what they do in MOTChallenge, unless they count from 0 as a detector's do.
    """
    if all(label.lstrip("-").isdecimal() for label in counts):
        if from_zero and counts.keys() - {"0", NO_CLASS} and not options.people:
            raise UserError(
                f"The class ids in {source}, {sorted(counts, key=int)}, count from 0, so they are not MOTChallenge's. "
                "Give --people for each id of people, as in `--people 0`."
            )
        regions = () if from_zero else DISTRACTORS
        return choose_roles(counts, options, source, people=PEDESTRIAN, regions=regions, are_actions=False)
    roles = choose_roles({label: count for label, count in counts.items() if label != NO_CLASS}, options, source)
    return replace(roles, people=[*roles.people, NO_CLASS])


def _keyframes(labelled: np.ndarray, sequence: _SequenceInfo, video_index: VideoIndex) -> pd.DataFrame:
    """Return a sequence's keyframes.

    If only every nth frame has boxes, the frames between are unlabelled, not empty.
    """
    frames = every_frame({sequence.name: sequence.length or labelled.max(initial=0) + 1}, video_index)
    stride = np.gcd.reduce(np.diff(labelled)) if len(labelled) > 2 else 1
    return frames[(frames.frame - labelled.min(initial=2**31)) % stride == 0]


def _sequence_info(path: Path, files: LabelFiles, video_index: VideoIndex) -> _SequenceInfo:
    """Read seqinfo.ini, beside the file or above its gt/ folder. Without one, the file or folder names the video."""
    folder = path.absolute().parent
    sequence_folder = folder.parent if folder.name == "gt" else folder
    info = next(
        (parent / "seqinfo.ini" for parent in (folder, sequence_folder) if (parent / "seqinfo.ini").is_file()), None
    )
    if info is None:
        return _SequenceInfo(video_index.infer_video_name(files.enclosing_names(path)))
    parser = configparser.ConfigParser(interpolation=None, inline_comment_prefixes=(";", "#"))
    try:
        parser.read_string(read_text(info), str(info))
        fields = {key: value.strip("\"'") for section in parser.values() for key, value in section.items() if value}
        length, width, height = (int(fields.get(key, 0)) for key in ("seqlength", "imwidth", "imheight"))
        name = fields.get("name") or video_index.infer_video_name(files.enclosing_names(path))
        return _SequenceInfo(name, length, float(fields.get("framerate", 0)), (width, height))
    except (configparser.Error, ValueError) as error:
        raise UserError(f"Cannot read {info}: {error}") from error


def _read_boxes(path: Path, titles: Sequence[str]) -> tuple[pd.DataFrame, list[Problem]]:
    """Read one file.

    If `titles` name only the frame, id and box, later columns follow the header or the usual order.
    """
    header = read_header(path, [FRAME, TRACK, *ANY_LAYOUT, *EXTRAS])
    by_position = not header and len(titles) <= 6
    if len(titles) == 6:
        titles = [*titles, *(header[6:] if header else (column.name for column in EXTRAS))]
    rows, problems = read_table(path, [FRAME, TRACK, *box_columns(titles or header, CORNER_AND_SIZE), *EXTRAS], titles)
    numbers = rows[["frame", "track"]]
    integers = ((numbers % 1 == 0) & (numbers.abs() < 2**31)).all(axis=1)
    fix = "write rows of frame,id,left,top,width,height."
    problems += problems_at(path, rows[~integers], ["frame", "track"], "A frame or id is not an integer", fix)
    # With ten columns and no header, the last three are a position in the world and not a class.
    label = pd.Series(normalize_class_ids(rows["class"])).astype(str)
    label = label.where((label != "") & (rows.z.isna() | (not by_position)), NO_CLASS)
    return with_corners(rows.assign(track=rows.track.where(rows.track >= 0), label=label)[integers]), problems


def _class_names(path: Path) -> dict[str, str]:
    """Return the class names by id, from the labels.txt that CVAT writes beside its export."""
    listing = path.with_name("labels.txt")
    names = filter(None, map(str.strip, read_text(listing).splitlines())) if listing.is_file() else ()
    return {str(number): name for number, name in enumerate(names, 1)}
