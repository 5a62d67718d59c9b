"""A model that takes a video."""

import logging
import shutil
import tempfile
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.components.action.saved import CARD, WEIGHTS, ActionModel
from actorlab.components.data.tables import BOX
from actorlab.components.detection.hub import DetectorSettings, HubDetector
from actorlab.components.detection.proposals import ProposeSettings, detected_people
from actorlab.components.errors import UserError
from actorlab.components.inference.tracks import link_tracks
from actorlab.components.video.ingest import ingest
from actorlab.components.video.media import Media
from actorlab.components.video.reader import open_stored

DETECTOR_SETTINGS, DETECTOR_WEIGHTS = "detector.json", "detector"
COLUMNS = ["video", "seconds", *BOX, "action", "score", "track"]

log = logging.getLogger(__name__)


def make_bundle(model: Path, settings: ProposeSettings, bundle: Path) -> None:
    """An action model with its detector. One that was scored on true boxes has only the detector's name."""
    bundle.mkdir()
    for name in (CARD, WEIGHTS):
        shutil.copyfile(model / name, bundle / name)
    (bundle / DETECTOR_SETTINGS).write_text(settings.detector.model_dump_json(indent=2), encoding="utf-8")
    if settings.boxes == "detector":
        HubDetector(settings.detector).save(bundle / DETECTOR_WEIGHTS)


class Predictor:
    """Finds each person in a video and scores every action for them."""

    def __init__(self, folder: Path) -> None:
        """`folder` is a bundle, or a bare action model, which gets the default detector. It may then go away."""
        self._model = ActionModel.load(folder)
        self.classes = list(self._model.card.classes)
        named = folder / DETECTOR_SETTINGS
        self._detection = DetectorSettings.model_validate_json(named.read_bytes() if named.exists() else "{}")
        if (folder / DETECTOR_WEIGHTS).exists():
            self._detector = HubDetector(self._detection, folder / DETECTOR_WEIGHTS)

    @cached_property
    def _detector(self) -> HubDetector:
        log.info("This model carries no detector's weights; using %s.", self._detection.model)
        return HubDetector(self._detection)

    def predict(self, video: str | Path, interval: float = 1.0, boxes: pd.DataFrame | None = None) -> pd.DataFrame:
        """A row for each person and action, every `interval` seconds from the start.

        `boxes`, with the columns seconds, x1, y1, x2 and y2, takes the place of the detector.
        """
        if not interval >= 0.01:
            raise UserError(f"The interval must be at least 0.01 seconds, not {interval}.")
        name = Path(video).stem
        with tempfile.TemporaryDirectory() as scratch:
            # Through the store, so that the model sees the pixels that it was trained and scored on.
            entry = Path(scratch, "video")
            ingest(Media(Path(video)), entry, self._model.card.store)
            duration = open_stored(entry).timeline.duration
            if boxes is None:
                keyframes = np.arange(0, duration, interval).round(6)
                people = detected_people(self._detector, entry, keyframes)
            else:
                people = boxes[["seconds", *BOX]].sort_values("seconds", kind="stable").assign(score=1.0)
                keyframes = people.seconds.unique()
                if (people.seconds > duration).any():
                    raise UserError(f"{video} lasts {duration:g} s, but has boxes until {keyframes.max():g} s.")
            people = people.reset_index(drop=True).assign(video=name)
            scores = self._model.score(people, {name: entry})
        rows = people.assign(track=link_tracks(people, keyframes)).loc[people.index.repeat(len(self.classes))]
        return rows.assign(action=self.classes * len(people), score=scores.ravel())[COLUMNS].reset_index(drop=True)
