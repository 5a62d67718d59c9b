"""Predictions as files. Each writer is a context that takes one video's moments in turn, and keeps few of them."""

import csv
import io
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import chain, compress
from pathlib import Path
from typing import IO
from xml.sax.saxutils import escape, quoteattr

import av
import numpy as np
import pandas as pd
from PIL import Image

from actorlab.data.exporters.ava import format_timestamp, format_video_names
from actorlab.data.tables import escape_formulas
from actorlab.inference.predictions import KeyframePrediction, Segment, Segmenter
from actorlab.reports.drawing import COLOURS, draw_boxes
from actorlab.video.clips import round_to_even, scaled_size
from actorlab.video.frames import FrameNormalizer
from actorlab.video.media import Media, printable_name
from actorlab.video.probe import EVERY_FRAME, probe
from actorlab.video.source import displayed_frames, open_source
from actorlab.video.timeline import TIME_TOLERANCE

# JOINED: One video's rows of the CSV files. They have no header, as the videos' parts are joined later.

Writer = Callable[[KeyframePrediction], None]


@contextmanager
def predictions_writer(path: Path, video: str, classes: Sequence[str]) -> Iterator[Writer]:
    name, *actions = _cells(escape_formulas(pd.Series([video, *classes])))
    with path.open("w", encoding="utf-8", newline="") as file:

        def write(moment: KeyframePrediction) -> None:
            for box, track, scores in _people(moment):
                start = f"{name},{moment.seconds:.12g},{box}"
                file.writelines(
                    f"{start},{action},{score:.9g},{track}\n" for action, score in zip(actions, scores, strict=True)
                )

        yield write


@contextmanager
def ava_writer(path: Path, video: str, ids: Sequence[int], time_offset: float) -> Iterator[Writer]:
    (name,) = _cells(format_video_names(pd.Series([video])))
    with path.open("w", encoding="utf-8", newline="") as file:

        def write(moment: KeyframePrediction) -> None:
            for box, _, scores in _people(moment):
                start = f"{name},{format_timestamp(moment.seconds + time_offset)},{box}"
                file.writelines(f"{start},{number},{score:.9g}\n" for number, score in zip(ids, scores, strict=True))

        yield write


@contextmanager
def segments_writer(path: Path, video: str, classes: Sequence[str]) -> Iterator[Writer]:
    name, *actions = _cells(escape_formulas(pd.Series([video, *classes])))
    segmenter = Segmenter(actions)
    with path.open("w", encoding="utf-8", newline="") as file:

        def write(ended: list[Segment]) -> None:
            for track, action, start, end, score in ended:
                file.write(f"{name},{track},{action},{start:.12g},{end:.12g},{score:.6g}\n")

        yield lambda moment: write(segmenter.add(moment))
        write(segmenter.finish())


def _people(moment: KeyframePrediction) -> Iterator[tuple[str, int, list[float]]]:
    boxes = (",".join(f"{edge:.9g}" for edge in box) for box in moment.boxes.tolist())
    return zip(boxes, moment.tracks.tolist(), moment.scores.tolist(), strict=True)


def _cells(names: pd.Series) -> Iterator[str]:
    """Quoted once, for the millions of rows that repeat them."""
    for name in names:
        csv.writer(cell := io.StringIO()).writerow([name])
        yield cell.getvalue().removesuffix("\r\n")


# JOINED: CVAT for video 1.1, to be corrected there and imported again.

UNDEFINED = "__undefined__"


@contextmanager
def cvat_writer(path: Path, media: Media, classes: Sequence[str], multi_label: bool) -> Iterator[Writer]:
    """Several actions at once are checkboxes, and one at a time is a choice called `action`."""
    footage = probe(Media(media.path, media.fps), EVERY_FRAME)
    assert footage.timeline
    frames, attributes = len(footage.timeline.starts), _Attributes(classes, multi_label)
    with path.open("w", encoding="utf-8") as file:
        file.write(f"""<?xml version="1.0" encoding="utf-8"?>
<annotations>
<version>1.1</version>
<meta><task>
<name>{escape(printable_name(media.path.stem))}</name><source>{escape(printable_name(media.path.name))}</source><mode>interpolation</mode>
<size>{frames}</size><start_frame>0</start_frame><stop_frame>{frames - 1}</stop_frame>
<original_size><width>{footage.width}</width><height>{footage.height}</height></original_size>
<labels><label><name>person</name><attributes>
{attributes.declared()}</attributes></label></labels>
</task></meta>
""")
        tracks = _Tracks(file, attributes, np.tile([footage.width, footage.height], 2), frames)
        yield tracks.add
        tracks.end(set(), frames)
        file.write("</annotations>\n")


class _Attributes:
    def __init__(self, classes: Sequence[str], multi_label: bool) -> None:
        self._classes, self._multi_label = classes, multi_label

    def declared(self) -> str:
        choice = ("action", "select", UNDEFINED, "\n".join([UNDEFINED, *self._classes]))
        rows = [(name, "checkbox", "false", "false") for name in self._classes] if self._multi_label else [choice]
        return "".join(
            f"<attribute><name>{escape(name)}</name><mutable>True</mutable><input_type>{kind}</input_type>"
            f"<default_value>{default}</default_value><values>{escape(values)}</values></attribute>\n"
            for name, kind, default, values in rows
        )

    def of(self, doing: np.ndarray) -> str:
        if self._multi_label:
            answers = {name: str(does).lower() for name, does in zip(self._classes, doing.tolist(), strict=False)}
        else:
            answers = {"action": self._classes[int(doing.argmax())] if doing.any() else UNDEFINED}
        return "".join(f"<attribute name={quoteattr(name)}>{escape(one)}</attribute>" for name, one in answers.items())


class _Tracks:
    """A track's boxes must stand together, so each waits in a file of its own until the track ends or breaks."""

    def __init__(self, file: IO[str], attributes: _Attributes, size: np.ndarray, frames: int) -> None:
        self._file, self._attributes, self._size, self._frames = file, attributes, size, frames
        self._open: dict[int, tuple[IO[str], str]] = {}  # with the rest of its latest box
        self._count, self._latest = 0, (-1, -1)

    def add(self, moment: KeyframePrediction) -> None:
        frame = moment.frames[0]
        if frame == self._latest[0]:  # keyframes can be closer than frames
            return
        self.end(set(moment.tracks.tolist()), frame)
        for track, box, doing in zip(moment.tracks.tolist(), moment.boxes * self._size, moment.doing, strict=True):
            corners = 'xtl="{:.2f}" ytl="{:.2f}" xbr="{:.2f}" ybr="{:.2f}"'.format(*box)
            rest = f'{corners} occluded="0" keyframe="1">{self._attributes.of(doing)}</box>\n'
            boxes = self._open[track][0] if track in self._open else _waiting_room()
            boxes.write(f'<box frame="{frame}" outside="0" {rest}')
            self._open[track] = boxes, rest
        self._latest = moment.frames

    def end(self, going_on: set[int], gone_by: int) -> None:
        gone_by = min(gone_by, self._latest[1] + 1)
        for track in sorted(self._open.keys() - going_on):
            boxes, rest = self._open.pop(track)
            self._file.write(f'<track id="{self._count}" label="person" source="auto">\n')
            with boxes:
                boxes.seek(0)
                shutil.copyfileobj(boxes, self._file)
            if gone_by < self._frames:
                self._file.write(f'<box frame="{gone_by}" outside="1" {rest}')
            self._file.write("</track>\n")
            self._count += 1


def _waiting_room() -> IO[str]:
    return tempfile.SpooledTemporaryFile(1 << 16, "w+", encoding="utf-8")


# JOINED: The video again, with its people and their actions drawn on it.

SMALLEST, LARGEST = 480, 1080  # short sides: the labels must be legible, and drawing must keep up
TICK = Fraction(1, 90_000)
LONGEST_GAP = 3600  # seconds. A longer one is shortened, as MP4 cannot show a frame for many hours.


@contextmanager
def video_writer(path: Path, media: Media, classes: Sequence[str]) -> Iterator[Writer]:
    """H.264 with no sound. It decodes the source for itself, as a model with context answers long after it looks.

    A gap in the source is black.
    """
    with open_source(media) as (source, first, rest), av.open(path, "w", "mp4", {"movflags": "faststart"}) as container:
        upright = FrameNormalizer(first, source.pixel_aspect, LARGEST)
        sides = upright.width, upright.height
        stream = container.add_stream(
            "libx264", options={"preset": "superfast", "x264-params": "colormatrix=smpte170m"}
        )
        assert isinstance(stream, av.VideoStream)
        stream.cctx.width, stream.cctx.height = round_to_even(np.maximum(sides, scaled_size(*sides, SMALLEST, LARGEST)))
        stream.cctx.time_base, stream.cctx.thread_type = TICK, "FRAME"  # so that it encodes while we draw
        frames = displayed_frames(media, source, chain([first], rest))
        shown, before, gaps_passed, skipped = next(frames, None), None, 0, 0.0

        def encode(image: Image.Image, seconds: float) -> None:
            frame = av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")
            frame.pts, frame.time_base = round((seconds - skipped) / TICK), TICK
            container.mux(stream.encode(frame))

        def write(after: KeyframePrediction | None) -> None:
            nonlocal shown, before, gaps_passed, skipped
            while shown and (seconds := source.starts[shown.number]) < (after.seconds if after else np.inf):
                for gap in source.gaps[gaps_passed:]:
                    if gap.end <= seconds + TIME_TOLERANCE:
                        encode(Image.new("RGB", (stream.cctx.width, stream.cctx.height)), gap.start)
                        before, gaps_passed = None, gaps_passed + 1
                        skipped += max(0, gap.end - gap.start - LONGEST_GAP)
                image = Image.fromarray(
                    upright(shown.frame).to_ndarray(width=stream.cctx.width, height=stream.cctx.height, format="rgb24")
                )
                encode(_drawn(image, seconds, before, after, classes), seconds)
                shown = next(frames, None)
            before = after

        yield write
        write(None)
        container.mux(stream.encode())


def _drawn(
    image: Image.Image,
    seconds: float,
    before: KeyframePrediction | None,
    after: KeyframePrediction | None,
    classes: Sequence[str],
) -> Image.Image:
    """With the nearer keyframe's people and actions. Someone who is on both glides from one box to the other."""
    nearer, other = (before, after) if before and (seconds < before.end or not after) else (after, before)
    if nearer is None or (after and seconds < nearer.start):
        return image
    boxes = nearer.boxes.copy()
    if other:
        _, mine, theirs = np.intersect1d(nearer.tracks, other.tracks, return_indices=True)
        boxes[mine] += (
            (other.boxes[theirs] - boxes[mine]) * (seconds - nearer.seconds) / (other.seconds - nearer.seconds)
        )
    labels = [list(compress(classes, doing)) for doing in nearer.doing]
    return draw_boxes(image, boxes, [COLOURS[track % len(COLOURS)] for track in nearer.tracks], labels)
