"""Detectors that run together on new video, as a registered model carries them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

from actorlab.core.section import Section
from actorlab.models.detection.finder import COLUMNS, Finder, as_table
from actorlab.models.detection.fusion import confident, fuse_tables
from actorlab.models.detection.hub import HubDetector
from actorlab.models.detection.members import MemberName
from actorlab.models.detection.saved import DETECTOR_CARD, CrowdDetector
from actorlab.models.weights import read_card
from actorlab.video.ingest import StoreSettings
from actorlab.video.reader import Video

ENSEMBLE_CARD = "ensemble.json"


class Seat(Section):
    weight: float = 1
    short_side: int | None = None


class EnsembleCard(Section):
    format_version: int = 1
    members: dict[MemberName, Seat]
    threshold: float
    fusion_iou: float = 0.55
    max_people: int = 500
    store: StoreSettings = StoreSettings()


def open_finder(model: Path | str, short_side: int | None) -> Finder:
    """A folder of ours or a file of released weights; or else a transformers model, by folder or hub name."""
    if isinstance(model, Path) and (model.is_file() or (model / DETECTOR_CARD).exists()):
        return CrowdDetector.load(model, short_side)
    return HubDetector(str(model), short_side)


@dataclass(frozen=True)
class Ensemble:
    card: EnsembleCard
    finders: Mapping[str, Finder]

    @classmethod
    def load(cls, folder: Path) -> Ensemble:
        card = read_card(EnsembleCard, folder / ENSEMBLE_CARD)
        return cls(card, {name: open_finder(folder / name, seat.short_side) for name, seat in card.members.items()})

    @classmethod
    def of_one(cls, folder: Path) -> Ensemble:
        """A trained member alone, at the threshold that its training chose."""
        member = CrowdDetector.load(folder)
        card = EnsembleCard(members={"member": Seat()}, threshold=member.card.threshold, store=member.card.store)
        return cls(card, {"member": member})

    def save(self, folder: Path) -> None:
        folder.mkdir()
        for name in self.card.members:
            self.finders[name].save(folder / name)
        (folder / ENSEMBLE_CARD).write_text(self.card.model_dump_json(indent=2), encoding="utf-8")

    def people(self, video: Video, seconds: np.ndarray) -> pd.DataFrame:
        card = self.card
        tables = [
            as_table(seconds, self.finders[name].detect(video, seconds)).assign(video="") for name in card.members
        ]
        fused = fuse_tables(tables, [seat.weight for seat in card.members.values()], card.fusion_iou)
        return confident(fused, card.threshold, card.max_people)[COLUMNS]
