"""CVAT for video 1.1, to be corrected there and imported again."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO
from xml.sax.saxutils import escape, quoteattr

import numpy as np

from actorlab.inference.moments import Moment
from actorlab.inference.writers.tables import Writer
from actorlab.video.media import Media, printable
from actorlab.video.survey import EVERY_FRAME, examine

UNDEFINED = "__undefined__"


@contextmanager
def cvat(path: Path, media: Media, classes: Sequence[str], multi_label: bool) -> Iterator[Writer]:
    """Several actions at once are checkboxes, and one at a time is a choice called `action`."""
    footage = examine(Media(media.path, media.fps), EVERY_FRAME)
    assert footage.timeline
    frames, attributes = len(footage.timeline.starts), _Attributes(classes, multi_label)
    with path.open("w", encoding="utf-8") as file:
        file.write(f"""<?xml version="1.0" encoding="utf-8"?>
<annotations>
<version>1.1</version>
<meta><task>
<name>{escape(printable(media.path.stem))}</name><source>{escape(printable(media.path.name))}</source><mode>interpolation</mode>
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

    def add(self, moment: Moment) -> None:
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
