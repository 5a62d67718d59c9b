"""A model that takes a video."""

import tempfile
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.components.data.tables import BOX
from actorlab.components.detection.ensemble import Ensemble
from actorlab.components.errors import UserError
from actorlab.components.inference.bundle import Bundle, stock_ensemble
from actorlab.components.inference.tracks import link_tracks
from actorlab.components.video.ingest import ingest
from actorlab.components.video.media import Media
from actorlab.components.video.reader import open_stored

COLUMNS = ["video", "seconds", *BOX, "action", "score", "track"]


class Predictor:
    """Finds each person in a video and scores every action for them. A detector alone has one action, `person`."""

    def __init__(self, folder: Path) -> None:
        """`folder` is a bundle, or a trained action model or detector. It may then go away."""
        self.bundle = bundle = Bundle.load(folder)
        self._model, self._store, self._rescorer = bundle.model, bundle.store, bundle.rescorer
        self.classes = bundle.classes

    @cached_property
    def _ensemble(self) -> Ensemble:
        return self.bundle.ensemble or stock_ensemble()

    def predict(self, video: str | Path, interval: float = 1.0, boxes: pd.DataFrame | None = None) -> pd.DataFrame:
        """A row for each person and action, every `interval` seconds from the start.

        `boxes`, with the columns seconds, x1, y1, x2 and y2, takes the place of the detector.
        """
        if not interval >= 0.01:
            raise UserError(f"The interval must be at least 0.01 seconds, not {interval}.")
        if self._model and boxes is None:
            self._model.card.require_context(interval > 1, "the interval must be at most 1 second")
        name = Path(video).stem
        with tempfile.TemporaryDirectory() as scratch:
            # Through the store, so that the model sees the pixels that it was trained and scored on.
            entry = Path(scratch, "video")
            ingest(Media(Path(video)), entry, self._store)
            duration = open_stored(entry).timeline.duration
            if boxes is None:
                keyframes = np.arange(0, duration, interval).round(6)
                people = self._ensemble.people(open_stored(entry), keyframes)
            else:
                people = boxes[["seconds", *BOX]].sort_values("seconds", kind="stable").assign(score=1.0)
                keyframes = people.seconds.unique()
                if (people.seconds > duration).any():
                    raise UserError(f"{video} lasts {duration:g} s, but has boxes until {keyframes.max():g} s.")
            people = people.reset_index(drop=True).assign(video=name)
            chances = self._model.chances(people, {name: entry}) if self._model else np.ones((len(people), 1))
            if self._rescorer:
                chances = self._rescorer.apply(chances, self._rescorer.evidence(people, {name: entry}))
        scores = chances * people.score.to_numpy(float)[:, None]
        rows = people.assign(track=link_tracks(people, keyframes)).loc[people.index.repeat(len(self.classes))]
        return rows.assign(action=self.classes * len(people), score=scores.ravel())[COLUMNS].reset_index(drop=True)
