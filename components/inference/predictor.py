"""A model that takes a video."""

import logging
import tempfile
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.components.action.card import CARD
from actorlab.components.action.rescoring.rescorer import Rescorer
from actorlab.components.action.saved import ActionModel, copy_model
from actorlab.components.data.tables import BOX
from actorlab.components.detection.ensemble import ENSEMBLE_CARD, Ensemble, EnsembleCard, Seat
from actorlab.components.detection.hub import HubDetector
from actorlab.components.detection.saved import DETECTOR_CARD
from actorlab.components.errors import UserError
from actorlab.components.inference.tracks import link_tracks
from actorlab.components.video.ingest import StoreSettings, ingest
from actorlab.components.video.media import Media
from actorlab.components.video.reader import open_stored

DETECTOR, RESCORING = "detector", "rescoring"
STOCK_DETECTOR, STOCK_THRESHOLD = "facebook/detr-resnet-50", 0.8
COLUMNS = ["video", "seconds", *BOX, "action", "score", "track"]

log = logging.getLogger(__name__)


def make_bundle(
    action_model: Path | None, ensemble: Ensemble | None, bundle: Path, rescorer: Rescorer | None = None
) -> None:
    """What a registered version holds: an action model, its detectors, or both."""
    bundle.mkdir()
    if action_model:
        copy_model(action_model, bundle)
    if rescorer and rescorer.settings.rules:
        rescorer.save(bundle / RESCORING)
    if ensemble:
        ensemble.save(bundle / DETECTOR)


class Predictor:
    """Finds each person in a video and scores every action for them. A detector alone has one action, `person`."""

    def __init__(self, folder: Path) -> None:
        """`folder` is a bundle, or a trained action model or detector. It may then go away."""
        carries_detector = (folder / DETECTOR / ENSEMBLE_CARD).exists()
        is_detector = (folder / DETECTOR_CARD).exists()
        if carries_detector or is_detector:
            self._ensemble = Ensemble.load(folder / DETECTOR) if carries_detector else Ensemble.of_one(folder)
        has_actions = (folder / CARD).exists() or not (carries_detector or is_detector)
        self._model = ActionModel.load(folder) if has_actions else None
        self._store = (self._model or self._ensemble).card.store or StoreSettings()
        self.classes = list(self._model.card.classes) if self._model else ["person"]
        self._rescorer = Rescorer.load(folder / RESCORING, self.classes) if (folder / RESCORING).exists() else None

    @cached_property
    def _ensemble(self) -> Ensemble:
        log.info("This model carries no detector; using %s.", STOCK_DETECTOR)
        card = EnsembleCard(members={"stock": Seat()}, threshold=STOCK_THRESHOLD)
        return Ensemble(card, {"stock": HubDetector(STOCK_DETECTOR)})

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
