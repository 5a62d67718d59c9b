"""Writers of one video's predictions: as CSV rows, as CVAT annotations, or drawn on the video.

Each is a context manager that yields a `Writer`, to be called with each keyframe's prediction in order. None of them
keeps more than a few predictions in memory. The CSV writers write no header, because the parts of several videos are
merged later.
"""

import csv
import io
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fractions import Fraction
from itertools import compress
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

type Writer = Callable[[KeyframePrediction], None]

CVAT_UNDEFINED = "__undefined__"

MIN_RENDERED_SIDE, MAX_RENDERED_SIDE = 480, 1080  # short sides: the labels must be legible, and drawing must keep up
TIME_BASE = Fraction(1, 90_000)
MAX_RENDERED_GAP = 3600  # seconds. A longer one is shortened, as MP4 cannot show a frame for many hours.


@contextmanager
def predictions_writer(path: Path, video: str, classes: Sequence[str]) -> Iterator[Writer]:
    """Write the rows of `predictions.csv`: one for each keyframe, person and class."""
    name, *actions = _csv_cells(escape_formulas(pd.Series([video, *classes])))
    with path.open("w", encoding="utf-8", newline="") as file:

        def write(prediction: KeyframePrediction) -> None:
            for box, track, scores in _csv_people(prediction):
                start = f"{name},{prediction.seconds:.12g},{box}"
                file.writelines(
                    f"{start},{action},{score:.9g},{track}\n" for action, score in zip(actions, scores, strict=True)
                )

        yield write


@contextmanager
def segments_writer(path: Path, video: str, classes: Sequence[str]) -> Iterator[Writer]:
    """Write the rows of `segments.csv`, each when its segment ends."""
    name, *actions = _csv_cells(escape_formulas(pd.Series([video, *classes])))
    segmenter = Segmenter(actions)
    with path.open("w", encoding="utf-8", newline="") as file:

        def write(ended: list[Segment]) -> None:
            for track, action, start, end, score in ended:
                file.write(f"{name},{track},{action},{start:.12g},{end:.12g},{score:.6g}\n")

        yield lambda prediction: write(segmenter.add(prediction))
        write(segmenter.finish())


@contextmanager
def ava_writer(path: Path, video: str, ids: Sequence[int], time_offset: float) -> Iterator[Writer]:
    """Write rows in AVA's format, with `ids` as the class ids and `time_offset` added to the times."""
    (name,) = _csv_cells(format_video_names(pd.Series([video])))
    with path.open("w", encoding="utf-8", newline="") as file:

        def write(prediction: KeyframePrediction) -> None:
            for box, _, scores in _csv_people(prediction):
                start = f"{name},{format_timestamp(prediction.seconds + time_offset)},{box}"
                file.writelines(f"{start},{number},{score:.9g}\n" for number, score in zip(ids, scores, strict=True))

        yield write


def _csv_people(prediction: KeyframePrediction) -> Iterator[tuple[str, int, list[float]]]:
    """Return each person's formatted box, track number and scores."""
    boxes = (",".join(f"{edge:.9g}" for edge in box) for box in prediction.boxes.tolist())
    return zip(boxes, prediction.tracks.tolist(), prediction.scores.tolist(), strict=True)


def _csv_cells(names: pd.Series) -> Iterator[str]:
    """Quote each name for CSV once, since millions of rows may repeat it."""
    for name in names:
        csv.writer(cell := io.StringIO()).writerow([name])
        yield cell.getvalue().removesuffix("\r\n")


@contextmanager
def cvat_writer(path: Path, media: Media, classes: Sequence[str], multi_label: bool) -> Iterator[Writer]:
    """Write CVAT for video 1.1 XML, which can be corrected in CVAT and imported again.

    With `multi_label`, each action is a checkbox. Otherwise there is one choice, called `action`.
    """
    info = probe(Media(media.path, media.fps), EVERY_FRAME)
    assert info.timeline
    frames, attributes = len(info.timeline.starts), _CvatAttributes(classes, multi_label)
    with path.open("w", encoding="utf-8") as file:
        file.write(f"""<?xml version="1.0" encoding="utf-8"?>
<annotations>
<version>1.1</version>
<meta><task>
<name>{escape(printable_name(media.path.stem))}</name><source>{escape(printable_name(media.path.name))}</source><mode>interpolation</mode>
<size>{frames}</size><start_frame>0</start_frame><stop_frame>{frames - 1}</stop_frame>
<original_size><width>{info.width}</width><height>{info.height}</height></original_size>
<labels><label><name>person</name><attributes>
{attributes.declared()}</attributes></label></labels>
</task></meta>
""")
        tracks = _CvatTracks(file, attributes, np.tile([info.width, info.height], 2), frames)
        yield tracks.add
        tracks.end(set(), frames)
        file.write("</annotations>\n")


class _CvatAttributes:
    """Formats actions as attributes of CVAT's `person` label."""

    def __init__(self, classes: Sequence[str], multi_label: bool) -> None:
        self._classes, self._multi_label = classes, multi_label

    def declared(self) -> str:
        """Return the XML that declares the attributes in the header."""
        choice = ("action", "select", CVAT_UNDEFINED, "\n".join([CVAT_UNDEFINED, *self._classes]))
        rows = [(name, "checkbox", "false", "false") for name in self._classes] if self._multi_label else [choice]
        return "".join(
            f"<attribute><name>{escape(name)}</name><mutable>True</mutable><input_type>{kind}</input_type>"
            f"<default_value>{default}</default_value><values>{escape(values)}</values></attribute>\n"
            for name, kind, default, values in rows
        )

    def of(self, doing: np.ndarray) -> str:
        """Return the XML of one box's attributes, from its (classes,) booleans."""
        if self._multi_label:
            values = {name: str(does).lower() for name, does in zip(self._classes, doing.tolist(), strict=False)}
        else:
            values = {"action": self._classes[int(doing.argmax())] if doing.any() else CVAT_UNDEFINED}
        return "".join(f"<attribute name={quoteattr(name)}>{escape(one)}</attribute>" for name, one in values.items())


class _CvatTracks:
    """Writes CVAT tracks. A track's boxes must be adjacent in the file, so they are spooled until it ends or breaks."""

    def __init__(self, file: IO[str], attributes: _CvatAttributes, size: np.ndarray, frames: int) -> None:
        self._file, self._attributes, self._size, self._frames = file, attributes, size, frames
        self._open: dict[int, tuple[IO[str], str]] = {}  # each track's spool, and the tail of its latest <box> element
        self._count, self._latest = 0, (-1, -1)

    def add(self, prediction: KeyframePrediction) -> None:
        """Add one keyframe's boxes, and write the tracks that it lacks."""
        frame = prediction.frames[0]
        if frame == self._latest[0]:  # keyframes can be closer than frames
            return
        self.end(set(prediction.tracks.tolist()), frame)
        for track, box, doing in zip(
            prediction.tracks.tolist(), prediction.boxes * self._size, prediction.doing, strict=True
        ):
            corners = 'xtl="{:.2f}" ytl="{:.2f}" xbr="{:.2f}" ybr="{:.2f}"'.format(*box)
            rest = f'{corners} occluded="0" keyframe="1">{self._attributes.of(doing)}</box>\n'
            boxes = self._open[track][0] if track in self._open else _spool()
            boxes.write(f'<box frame="{frame}" outside="0" {rest}')
            self._open[track] = boxes, rest
        self._latest = prediction.frames

    def end(self, continuing: set[int], end_frame: int) -> None:
        """Write every open track that is not in `continuing`, marking it as outside from `end_frame` at the latest."""
        end_frame = min(end_frame, self._latest[1] + 1)
        for track in sorted(self._open.keys() - continuing):
            boxes, rest = self._open.pop(track)
            self._file.write(f'<track id="{self._count}" label="person" source="auto">\n')
            with boxes:
                boxes.seek(0)
                shutil.copyfileobj(boxes, self._file)
            if end_frame < self._frames:
                self._file.write(f'<box frame="{end_frame}" outside="1" {rest}')
            self._file.write("</track>\n")
            self._count += 1


def _spool() -> IO[str]:
    return tempfile.SpooledTemporaryFile(1 << 16, "w+", encoding="utf-8")


@contextmanager
def video_writer(path: Path, media: Media, classes: Sequence[str]) -> Iterator[Writer]:
    """Write the video with its boxes and actions drawn on it, as H.264 with no audio. A gap is black.

    It decodes the source a second time, because a model with temporal context predicts a keyframe long after its frames
    were read.
    """
    with (
        open_source(media) as (source, first, decoded),
        av.open(path, "w", "mp4", {"movflags": "faststart"}) as container,
    ):
        normalizer = FrameNormalizer(first, source.pixel_aspect, MAX_RENDERED_SIDE)
        sides = normalizer.width, normalizer.height
        stream = container.add_stream(
            "libx264", options={"preset": "superfast", "x264-params": "colormatrix=smpte170m"}
        )
        assert isinstance(stream, av.VideoStream)
        stream.cctx.width, stream.cctx.height = round_to_even(
            np.maximum(sides, scaled_size(*sides, MIN_RENDERED_SIDE, MAX_RENDERED_SIDE))
        )
        stream.cctx.time_base, stream.cctx.thread_type = TIME_BASE, "FRAME"  # so that it encodes while we draw
        frames = displayed_frames(media, source, decoded)
        displayed, before, gaps_passed, skipped = next(frames, None), None, 0, 0.0

        def encode(image: Image.Image, seconds: float) -> None:
            frame = av.VideoFrame.from_ndarray(np.asarray(image), "rgb24")
            frame.pts, frame.time_base = round((seconds - skipped) / TIME_BASE), TIME_BASE
            container.mux(stream.encode(frame))

        def write(after: KeyframePrediction | None) -> None:
            nonlocal displayed, before, gaps_passed, skipped
            while displayed and (seconds := source.starts[displayed.number]) < (after.seconds if after else np.inf):
                for gap in source.gaps[gaps_passed:]:
                    if gap.end <= seconds + TIME_TOLERANCE:
                        encode(Image.new("RGB", (stream.cctx.width, stream.cctx.height)), gap.start)
                        before, gaps_passed = None, gaps_passed + 1
                        skipped += max(0, gap.end - gap.start - MAX_RENDERED_GAP)
                image = Image.fromarray(
                    normalizer(displayed.frame).to_ndarray(
                        width=stream.cctx.width, height=stream.cctx.height, format="rgb24"
                    )
                )
                encode(_draw_people(image, seconds, before, after, classes), seconds)
                displayed = next(frames, None)
            before = after

        yield write
        write(None)
        container.mux(stream.encode())


def _draw_people(
    image: Image.Image,
    seconds: float,
    before: KeyframePrediction | None,
    after: KeyframePrediction | None,
    classes: Sequence[str],
) -> Image.Image:
    """Draw the nearer keyframe's people and actions. The box of a track that is in both keyframes is interpolated."""
    nearer, other = (before, after) if before and (seconds < before.end or not after) else (after, before)
    if nearer is None or (after and seconds < nearer.start):
        return image
    boxes = nearer.boxes.copy()
    if other:
        _, in_nearer, in_other = np.intersect1d(nearer.tracks, other.tracks, return_indices=True)
        boxes[in_nearer] += (
            (other.boxes[in_other] - boxes[in_nearer]) * (seconds - nearer.seconds) / (other.seconds - nearer.seconds)
        )
    labels = [list(compress(classes, doing)) for doing in nearer.doing]
    return draw_boxes(image, boxes, [COLOURS[track % len(COLOURS)] for track in nearer.tracks], labels)
