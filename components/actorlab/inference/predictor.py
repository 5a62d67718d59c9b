"""A model that takes a video."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from actorlab.core.errors import UserError
from actorlab.data.geometry import MAX_COORDINATE, is_valid_box, measure_boxes
from actorlab.data.tables import BOX
from actorlab.inference import keyframes as timing
from actorlab.inference.bundle import Bundle, default_ensemble
from actorlab.inference.keyframes import FrameBuffer, StoredFrameBuffer, open_frame_buffer
from actorlab.inference.predictions import SEGMENT_COLUMNS, KeyframePrediction, Tracker, predictions_table, segments_of
from actorlab.models.action.feature_bank import sort_detections
from actorlab.models.action.streaming import clip_frame_offsets, stream_probabilities
from actorlab.models.detection.ensemble import Ensemble
from actorlab.video.media import Media, UnreadableVideo, printable_name
from actorlab.video.store import is_stored
from actorlab.video.timeline import TIME_TOLERANCE, Gap, gaps_between

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Stretch:
    """Some keyframes in a row, with all that needs their pictures but the actions."""

    keyframes: list[timing.Keyframe]
    frames: np.ndarray
    people: pd.DataFrame
    evidence: list[np.ndarray]

    @property
    def seconds(self) -> np.ndarray:
        return np.array([keyframe.seconds for keyframe in self.keyframes])


class Predictor:
    """Finds each person in a video and scores every action for them. A detector alone has one action, `person`."""

    def __init__(self, folder: Path) -> None:
        """`folder` is a bundle, or a trained action model or detector. It may then go away."""
        self.bundle = Bundle.load(folder)
        self.classes, self.thresholds = self.bundle.classes, self.bundle.thresholds

    def predict(
        self,
        video: str | Path,
        interval: float = 1.0,
        boxes: pd.DataFrame | None = None,
        keyframes: ArrayLike | None = None,
    ) -> pd.DataFrame:
        """A row for each person and action. The arguments are those of `stream`."""
        return predictions_table(
            printable_name(Path(video).stem), self.stream(video, interval, boxes, keyframes), self.classes
        )

    def segments(self, video: str | Path, interval: float = 1.0) -> pd.DataFrame:
        """Who did what, from when to when."""
        return self.as_segments(printable_name(Path(video).stem), self.stream(video, interval))

    def as_segments(self, name: str, moments: Iterable[KeyframePrediction]) -> pd.DataFrame:
        rows = [(name, *segment) for segment in segments_of(moments, self.classes)]
        return pd.DataFrame(rows, columns=SEGMENT_COLUMNS).sort_values(["start", "track"], ignore_index=True)

    def stream(
        self,
        video: str | Path | Media,
        interval: float = 1.0,
        boxes: pd.DataFrame | None = None,
        keyframes: ArrayLike | None = None,
        name: str | None = None,
        on_gap: Callable[[Gap], object] | None = None,
    ) -> Iterator[KeyframePrediction]:
        """Each keyframe in turn, in constant memory: one every `interval` seconds, or those at the times `keyframes`.

        `video` is a source file, or an entry of the clip store. `boxes`, with the columns seconds, x1, y1, x2 and y2,
        takes the place of the detector; its corners are fractions of the picture. Rescoring rules know the video by
        `name`, which is its path by default. A span with no sound pictures has no keyframes. After the last keyframe
        each such span is passed to `on_gap`, or else logged as a warning.
        """
        media, model = video if isinstance(video, Media) else Media(Path(video)), self.bundle.model
        if not 0.01 <= interval < np.inf:
            raise UserError(f"The interval must be at least 0.01 seconds, not {interval}.")
        boxes = None if boxes is None else checked_boxes(boxes)
        times = _given_times(boxes, keyframes)
        if model and times is None:
            model.card.require_dense_keyframes(interval > 1, "the interval must be at most 1 second")
        is_entry = media.path.suffix in ("", ".mp4") and is_stored(media.path.with_suffix(""))
        with (
            nullcontext(StoredFrameBuffer(media.path.with_suffix(""), media.start))
            if is_entry
            else open_frame_buffer(media, self.bundle.store.max_short_side) as reel
        ):
            planned = (
                timing.every(interval, reel.start, reel.gaps)
                if times is None
                else timing.at(times, interval, reel.start)
            )
            lots = timing.wound_to(
                reel,
                planned,
                clip_frame_offsets(model) if model else np.zeros(1),
                0 if times is None else TIME_TOLERANCE,
            )
            stretches = (self._look_at(reel, lot, name or name_for_rules(media.path), boxes) for lot in lots)
            tracker = Tracker(reel.width / reel.height, reel.gaps)
            if model:
                scored = stream_probabilities(model, reel, stretches)
            else:
                scored = ((one, np.ones((len(one.people), 1))) for one in stretches)
            for stretch, chances in scored:
                yield from self._moments(stretch, chances, tracker)
            if times is not None and (times >= reel.duration + TIME_TOLERANCE).any():
                raise UnreadableVideo(
                    media.path, f"it lasts {reel.duration:g} s, but has keyframes until {times[-1]:g} s"
                )
            for gap in gaps_between(reel.gaps, reel.start, reel.duration):
                if on_gap:
                    on_gap(gap)
                else:
                    log.warning(gap_note(printable_name(str(media.path)), gap))

    @cached_property
    def _ensemble(self) -> Ensemble:
        return self.bundle.ensemble or default_ensemble()

    def _look_at(
        self, reel: FrameBuffer, keyframes: list[timing.Keyframe], name: str, boxes: pd.DataFrame | None
    ) -> _Stretch:
        _, seconds, ends = np.array(keyframes).T
        if boxes is None:
            people = self._ensemble.detect(reel, seconds)
        else:
            people = boxes.loc[boxes.seconds.isin(seconds), ["seconds", *BOX]].assign(score=1.0)
        people, rescorer = sort_detections(people.assign(video=name)).reset_index(drop=True), self.bundle.rescorer
        evidence = rescorer.evidence(people, lambda _: reel, quiet=True) if rescorer else []
        return _Stretch(keyframes, np.column_stack([*map(reel.frame_numbers, (seconds, ends))]), people, evidence)

    def _moments(self, stretch: _Stretch, chances: np.ndarray, tracker: Tracker) -> Iterator[KeyframePrediction]:
        if self.bundle.rescorer:
            chances = self.bundle.rescorer.apply(chances, stretch.evidence)
        people = stretch.people
        boxes, scores = people[BOX].to_numpy(float), chances * people.score.to_numpy(float)[:, None]
        doing, times = self.bundle.decide(scores), people.seconds.to_numpy()
        for (start, seconds, end), frames in zip(stretch.keyframes, stretch.frames.tolist(), strict=True):
            here = times == seconds
            tracks = tracker.link(seconds, boxes[here])
            yield KeyframePrediction(seconds, start, end, tuple(frames), boxes[here], tracks, scores[here], doing[here])


def gap_note(video: str, gap: Gap) -> str:
    return f"Left out {video} {gap.span}: {gap.cause.value}."


def name_for_rules(path: Path) -> str:
    return printable_name(os.path.abspath(path.with_suffix("")))  # noqa: PTH100  # a link keeps its own name


def checked_boxes(boxes: pd.DataFrame) -> pd.DataFrame:
    """Their times and corners as numbers, if they meet the rules for a dataset's boxes."""
    if missing := [column for column in ("seconds", *BOX) if column not in boxes]:
        raise UserError(f"The boxes lack the columns {missing}.")
    numbers = boxes[["seconds", *BOX]].apply(pd.to_numeric, errors="coerce").astype(float)
    for is_bad, fault in (
        (~np.isfinite(numbers[BOX]).all(axis=1), "have a corner that is not a number"),
        (
            measure_boxes(numbers)["max_coordinate"] > MAX_COORDINATE,
            "are not in fractions of the picture. Divide corners in pixels by the picture's width and height",
        ),
        (
            ~is_valid_box(numbers),
            "are empty, inverted or wholly outside the picture. Give x1 < x2 and y1 < y2, not a size",
        ),
    ):
        if is_bad.any():
            seconds, *corners = boxes.loc[np.asarray(is_bad), ["seconds", *BOX]].iloc[0]
            example = f"The first is {', '.join(map(str, corners))} at {seconds} s"
            raise UserError(f"{is_bad.sum():,} of the {len(boxes):,} boxes {fault}. {example}.")
    return numbers


def _given_times(boxes: pd.DataFrame | None, keyframes: ArrayLike | None) -> np.ndarray | None:
    given = [times for times in (keyframes, None if boxes is None else boxes.seconds) if times is not None]
    if not given:
        return None
    times = np.unique(np.concatenate([np.ravel(one) for one in given]).astype(float))
    if not (np.isfinite(times) & (times >= 0)).all():
        raise UserError("A keyframe's time must be a number of seconds from the start of the video.")
    return times
