"""The predictor, which takes a video through detection, action scoring and tracking."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from actorlab.core.errors import UserError
from actorlab.data.geometry import MAX_COORDINATE, is_valid_box, measure_boxes
from actorlab.data.tables import BOX
from actorlab.inference.bundle import Bundle, default_ensemble
from actorlab.inference.keyframes import (
    FrameBuffer,
    KeyframeSpan,
    buffered_chunks,
    given_keyframes,
    open_frame_buffer,
    regular_keyframes,
)
from actorlab.inference.predictions import (
    SEGMENT_COLUMNS,
    KeyframePrediction,
    Tracker,
    find_segments,
    predictions_table,
)
from actorlab.models.action.feature_bank import sort_detections
from actorlab.models.action.streaming import clip_frame_offsets, stream_probabilities
from actorlab.models.detection.ensemble import Ensemble
from actorlab.video.media import Media, UnreadableVideo, printable_name
from actorlab.video.timeline import TIME_TOLERANCE, Gap, gaps_between

log = logging.getLogger(__name__)


class Predictor:
    """Finds each person in a video, and scores every action for them.

    Get one from `actorlab.load`. It runs on the GPU if there is one. A model that has no detector of its own downloads
    `facebook/detr-resnet-50` when it first needs one. A detector alone has one class, `person`.

    Args:
        folder: The folder of a registered version, a trained action model or a trained detector. It is not needed
            once the predictor has been created.

    Attributes:
        classes: The names of the actions, in the order of the columns of `KeyframePrediction.scores`.
        thresholds: For each class name, the score above which a person counts as doing that action.
    """

    def __init__(self, folder: Path) -> None:
        self.bundle = Bundle.load(folder)
        self.classes, self.thresholds = self.bundle.classes, self.bundle.thresholds

    def predict(
        self,
        video: str | Path,
        interval: float = 1.0,
        boxes: pd.DataFrame | None = None,
        keyframes: ArrayLike | None = None,
    ) -> pd.DataFrame:
        """Score every action for every person at each keyframe of a video.

        Args:
            video: The path of a video file, of a still image, or of an entry of the clip store.
            interval: The seconds between keyframes. It must be at least 0.01, and at most 1 for a model that uses
                a feature bank or a memory.
            boxes: People to score in place of the detector's: a table with the columns `seconds`, `x1`, `y1`, `x2`
                and `y2`, whose corners are fractions of the frame. Their times become the keyframes, and each box
                has a score of 1.
            keyframes: Times in seconds to predict at, in place of one every `interval`. With `boxes`, the times
                of both are used.

        Returns:
            A table with a row for each keyframe, person and class, in order of time. Its columns are:

            - `video`: the file's name without its extension.
            - `seconds`: the keyframe's time.
            - `x1`, `y1`, `x2`, `y2`: the person's box, as fractions of the upright frame.
            - `action`: the class's name.
            - `score`: the action's probability times the box's score.
            - `track`: a number that follows the person from one keyframe to the next.

        Raises:
            UserError: The video cannot be read, a keyframe lies after its end, or an argument is invalid.
        """
        predictions = self.stream(video, interval, boxes, keyframes)
        return predictions_table(printable_name(Path(video).stem), predictions, self.classes)

    def segments(self, video: str | Path, interval: float = 1.0) -> pd.DataFrame:
        """Find who did what in a video, and from when to when.

        A segment is an unbroken run of keyframes at which one track does one action.

        Args:
            video: The path of the video, as for `predict`.
            interval: The seconds between keyframes, as for `predict`.

        Returns:
            A table with a row for each segment, sorted by start and track. Its columns are:

            - `video`: the file's name without its extension.
            - `track`: the person's track number, as in `predict`.
            - `action`: the class's name.
            - `start`, `end`: seconds. They reach half an interval beyond the first and last keyframes, but not
              outside the video or into a gap.
            - `score`: the mean of the keyframes' scores.

        Raises:
            UserError: The video cannot be read, or the interval is invalid.
        """
        return self.as_segments(printable_name(Path(video).stem), self.stream(video, interval))

    def as_segments(self, name: str, predictions: Iterable[KeyframePrediction]) -> pd.DataFrame:
        """Join the predictions from `stream` into segments, without running the model again.

        Args:
            name: The value for the `video` column.
            predictions: One video's predictions, in order of time.

        Returns:
            The table that `segments` returns.
        """
        rows = [(name, *segment) for segment in find_segments(predictions, self.classes)]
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
        """Predict a video one keyframe at a time, in constant memory.

        A gap, which is a span of the video that is damaged or was not recorded, has no keyframes.

        Args:
            video: The path of the video, as for `predict`, or a `Media`, which can also describe a folder of frames
                or a time range.
            interval: The seconds between keyframes, as for `predict`.
            boxes: People to score in place of the detector's, as for `predict`.
            keyframes: Times to predict at, as for `predict`.
            name: The name by which rescoring rules match the video. The default is its absolute path without
                the extension.
            on_gap: A function that is called after the last keyframe with each gap, which has a `start`, an `end`
                and a `cause`. By default, each gap is logged as a warning.

        Yields:
            A `KeyframePrediction` for each keyframe in order of time, including those at which nobody is found.

        Raises:
            UserError: As for `predict`. It is raised during iteration, not by the call itself.
        """
        media, model = video if isinstance(video, Media) else Media(Path(video)), self.bundle.model
        if not 0.01 <= interval < np.inf:
            raise UserError(f"The interval must be at least 0.01 seconds, not {interval}.")
        boxes = None if boxes is None else validate_boxes(boxes)
        times = _given_times(boxes, keyframes)
        if model and times is None:
            model.card.require_dense_keyframes(interval > 1, "the interval must be at most 1 second")
        with open_frame_buffer(media, self.bundle.store.max_short_side) as buffer:
            if times is None:
                planned, slack = regular_keyframes(interval, buffer.start, buffer.gaps), 0.0
            else:
                planned, slack = given_keyframes(times, interval, buffer.start), TIME_TOLERANCE
            offsets = clip_frame_offsets(model) if model else np.zeros(1)
            chunks = (
                self._detect(buffer, spans, name or name_for_rules(media.path), boxes)
                for spans in buffered_chunks(buffer, planned, offsets, slack)
            )
            tracker = Tracker(buffer.width / buffer.height, buffer.gaps)
            if model:
                scored = stream_probabilities(model, buffer, chunks)
            else:
                scored = ((one, np.ones((len(one.people), 1))) for one in chunks)
            for chunk, probabilities in scored:
                yield from self._keyframe_predictions(chunk, probabilities, tracker)
            if times is not None and (times >= buffer.duration + TIME_TOLERANCE).any():
                raise UnreadableVideo(
                    media.path, f"it lasts {buffer.duration:g} s, but has keyframes until {times[-1]:g} s"
                )
            for gap in gaps_between(buffer.gaps, buffer.start, buffer.duration):
                if on_gap:
                    on_gap(gap)
                else:
                    log.warning(describe_gap(printable_name(str(media.path)), gap))

    @cached_property
    def _ensemble(self) -> Ensemble:
        return self.bundle.ensemble or default_ensemble()

    def _detect(
        self, buffer: FrameBuffer, keyframes: list[KeyframeSpan], name: str, boxes: pd.DataFrame | None
    ) -> _Chunk:
        """Find the people at these keyframes, or take them from `boxes`."""
        _, seconds, ends = np.array(keyframes).T
        if boxes is None:
            people = self._ensemble.detect(buffer, seconds)
        else:
            people = boxes.loc[boxes.seconds.isin(seconds), ["seconds", *BOX]].assign(score=1.0)
        people, rescorer = sort_detections(people.assign(video=name)).reset_index(drop=True), self.bundle.rescorer
        evidence = rescorer.evidence(people, lambda _: buffer, quiet=True) if rescorer else []
        return _Chunk(keyframes, np.column_stack([*map(buffer.frame_numbers, (seconds, ends))]), people, evidence)

    def _keyframe_predictions(
        self, chunk: _Chunk, probabilities: np.ndarray, tracker: Tracker
    ) -> Iterator[KeyframePrediction]:
        """Rescore a chunk's (people, classes) probabilities, split them by keyframe and link the tracks."""
        if self.bundle.rescorer:
            probabilities = self.bundle.rescorer.apply(probabilities, chunk.evidence)
        people = chunk.people
        boxes, scores = people[BOX].to_numpy(float), probabilities * people.score.to_numpy(float)[:, None]
        doing, times = self.bundle.decide(scores), people.seconds.to_numpy()
        for (start, seconds, end), frames in zip(chunk.keyframes, chunk.frames.tolist(), strict=True):
            here = times == seconds
            tracks = tracker.link(seconds, boxes[here])
            yield KeyframePrediction(seconds, start, end, tuple(frames), boxes[here], tracks, scores[here], doing[here])


@dataclass(frozen=True)
class _Chunk:
    """Consecutive keyframes with their detections: all that is read from their frames, apart from the actions."""

    keyframes: list[KeyframeSpan]
    frames: np.ndarray  # (keyframes, 2): the frame numbers at each keyframe and at the end of its span
    people: pd.DataFrame
    evidence: list[np.ndarray]  # for the rescoring rules

    @property
    def seconds(self) -> np.ndarray:
        """The keyframes' times."""
        return np.array([keyframe.seconds for keyframe in self.keyframes])


def describe_gap(video: str, gap: Gap) -> str:
    """Return the warning that a gap in a video was left out."""
    return f"Left out {video} {gap.span}: {gap.cause.value}."


def name_for_rules(path: Path) -> str:
    """Return the name by which rescoring rules match a video file: its absolute path without the extension."""
    return printable_name(os.path.abspath(path.with_suffix("")))  # noqa: PTH100  # a link keeps its own name


def validate_boxes(boxes: pd.DataFrame) -> pd.DataFrame:
    """Return the boxes' times and corners as floats. Raise a `UserError` if a dataset would reject any of them."""
    if missing := [column for column in ("seconds", *BOX) if column not in boxes]:
        raise UserError(f"The boxes lack the columns {missing}.")
    numbers = boxes[["seconds", *BOX]].apply(pd.to_numeric, errors="coerce").astype(float)
    for is_bad, problem in (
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
            raise UserError(f"{is_bad.sum():,} of the {len(boxes):,} boxes {problem}. {example}.")
    return numbers


def _given_times(boxes: pd.DataFrame | None, keyframes: ArrayLike | None) -> np.ndarray | None:
    """Return the sorted, distinct times of the boxes and keyframes, or None if neither was given."""
    given = [times for times in (keyframes, None if boxes is None else boxes.seconds) if times is not None]
    if not given:
        return None
    times = np.unique(np.concatenate([np.ravel(one) for one in given]).astype(float))
    if not (np.isfinite(times) & (times >= 0)).all():
        raise UserError("A keyframe's time must be a number of seconds from the start of the video.")
    return times
