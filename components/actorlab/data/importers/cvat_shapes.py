"""The boxes of a CVAT export, and which frames they show to have been labelled."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from xml.etree.ElementTree import Element

import numpy as np

from actorlab.data.importers.attributes import Actions
from actorlab.data.importers.cvat_actions import attributes_of, is_outside
from actorlab.data.importers.records import Corners, Record, around, corners_of, glide, rotated
from actorlab.data.importers.roles import OBJECT

Shapes = list[tuple[int, Element]]  # with their frames, in order


@dataclass
class Drawing:
    """What is drawn on one video, or on a list of images. Records have only a frame, and get their video later."""

    meaning: Actions
    records: list[Record] = field(default_factory=list)
    unused: Counter[str] = field(default_factory=Counter)
    doubtful: set[int] = field(default_factory=set)  # frames with something unread that may be a person
    listed: set[int] = field(default_factory=set)  # frames that any track has a shape on
    skipped: set[int] = field(default_factory=set)  # frames that a track leaves out, though it lists all its others
    deleted: frozenset[int] = frozenset()  # frames that CVAT says were deleted
    cut_short: set[int] = field(default_factory=set)  # the last frames of tracks that stop while being interpolated

    def add_shape(self, label: str, shape: Element, frame: int, place: str) -> None:
        """A shape on one frame. A person who is not drawn as a box becomes an ignore region."""
        roles = self.meaning.roles
        if shape.tag == "box":
            if roles.keeps(label):
                actions = self.meaning.of(label, attributes_of(shape).items())
                self.records.append(Record("", frame, _corners(shape), place, actions, None, label in roles.regions))
            return
        self.unused[f"{shape.tag} shapes labelled {label}" if shape.tag != "tag" else f"tags labelled {label}"] += 1
        if label in roles.people or (shape.tag in ("skeleton", "points", "tag") and not OBJECT.fullmatch(label)):
            self.doubtful.add(frame)
        if roles.keeps(label) and shape.tag != "skeleton" and (corners := _outline(shape)):
            self.records.append(Record("", frame, corners, place, ignore=True))

    def add_track(self, track: Element, number: int, shapes: Shapes, frames: range, offset: int) -> None:
        """Exports list every frame. Where a track has only its keyframes, boxes glide and attributes hold."""
        label, step = track.get("label", "").strip(), frames.step
        visible = [(frame, shape) for frame, shape in shapes if not is_outside(shape)]
        gaps = [(a, b) for (a, shape), (b, _) in pairwise(shapes) if b - a > step and not is_outside(shape)]
        steps = [b - a for (a, first), (b, second) in pairwise(shapes) if not (is_outside(first) or is_outside(second))]
        complete = steps.count(step) > len(steps) / 2 or any(shape.get("keyframe") == "0" for _, shape in shapes)
        self.listed.update(frame for frame, _ in shapes)
        if shapes[-1][1].get("keyframe") == "0" and not is_outside(shapes[-1][1]):
            self.cut_short.add(shapes[-1][0])
        if complete:
            self.skipped.update(frame for a, b in gaps for frame in range(a + step, min(b, frames.stop), step))

        # CVAT exports a box that was drawn on one frame as a track too.
        if (len(visible) == 1 and not gaps) or any(shape.tag != "box" for _, shape in shapes):
            for frame, shape in visible:
                shape.extend(track.findall("attribute"))
                self.add_shape(label, shape, frame, f"track {number}, frame {frame + offset}")
        elif self.meaning.roles.keeps(label):
            end = frames.stop if gaps and not complete else 0
            self.records += self._follow(track, number, [*shapes, (end, shapes[-1][1])], frames, offset, complete)

    def keyframes(self, frames: range) -> np.ndarray:
        """The frames of a video that were labelled. Those that every track leaves out were deleted from the task."""
        deleted = (self.skipped - self.listed) | self.deleted
        # CVAT writes an open track up to the task's last frame, unless the last frames were deleted.
        if (last := max(self.listed, default=0)) in self.cut_short:
            deleted |= set(range(last + frames.step, frames.stop, frames.step))
        self.records = [record for record in self.records if record.when not in deleted]
        self.unused["frames that were deleted in CVAT"] += len(deleted)
        if self.doubtful and not self.frames_with_people():  # the video is labelled, but not with boxes
            self.doubtful.update(frames)
        self.drop_doubtful()
        return np.setdiff1d(np.array(frames, int), np.array([*deleted, *self.doubtful], int))

    def frames_with_people(self) -> set[int]:
        return {int(record.when) for record in self.records if not record.ignore}

    def drop_doubtful(self) -> None:
        """Keep in `doubtful` the frames that would otherwise say that nobody is there, and forget their regions."""
        self.doubtful -= self.frames_with_people()
        self.records = [record for record in self.records if record.when not in self.doubtful]

    def _follow(
        self, track: Element, number: int, boxes: Shapes, frames: range, offset: int, complete: bool
    ) -> Iterator[Record]:
        """In the gap of a track that lists its other frames, the person may or may not be there, and is ignored."""
        label, attributes = track.get("label", "").strip(), attributes_of(track)
        ignore = label in self.meaning.roles.regions
        for (frame, box), (until, following) in pairwise(boxes):
            attributes |= attributes_of(box)
            if is_outside(box):
                continue
            corners, actions = _corners(box), self.meaning.of(label, attributes.items())
            place = f"track {number}, frame {frame + offset}"
            yield Record("", frame, corners, place, actions, number, ignore)
            for between in range(frame + frames.step, min(until, frames.stop), frames.step):
                moved = glide(corners, _corners(following), (between - frame) / (until - frame))
                yield Record("", between, moved, place, actions, number, ignore or complete)


def _corners(box: Element) -> Corners:
    return rotated([float(box.attrib[name]) for name in ("xtl", "ytl", "xbr", "ybr")], float(box.get("rotation", 0)))


def _outline(shape: Element) -> Corners | None:
    """The box around a polygon, a mask or an ellipse."""
    if shape.tag == "polygon":
        return around([float(number) for number in shape.attrib["points"].replace(";", ",").split(",")])
    if shape.tag == "mask":
        return corners_of(*(float(shape.attrib[name]) for name in ("left", "top", "width", "height")))
    if shape.tag == "ellipse":
        x, y, rx, ry = (float(shape.attrib[name]) for name in ("cx", "cy", "rx", "ry"))
        return rotated((x - rx, y - ry, x + rx, y + ry), float(shape.get("rotation", 0)))
    return None
