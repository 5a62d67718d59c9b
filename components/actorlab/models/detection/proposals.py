"""The boxes that an action model is scored on."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from actorlab.core.errors import UserError
from actorlab.core.section import Section
from actorlab.data.dataset import Dataset
from actorlab.data.prepared import Prepared
from actorlab.evaluation.detections import Assessment, Verdict
from actorlab.models.detection.ensemble import EnsembleCard, Seat
from actorlab.models.detection.fusion import confident, fuse_tables
from actorlab.models.detection.lineup import Lineup, ProposeSettings
from actorlab.models.weights import read_card
from actorlab.video.ingest import StoreSettings

CARD = "proposals.json"


class ProposalsCard(Section):
    format_version: int = 1
    origin: str
    lineup: str  # its identity
    ensemble: EnsembleCard | None  # of the members that can run on new video, with a threshold for them alone


@dataclass(frozen=True)
class Proposals:
    """`keyframes` are all that were looked at; one with no row in `people` had nobody to be found."""

    card: ProposalsCard
    keyframes: pd.DataFrame
    people: pd.DataFrame

    def save(self, folder: Path) -> None:
        folder.mkdir()
        (folder / CARD).write_text(self.card.model_dump_json(indent=2), encoding="utf-8")
        self.keyframes.to_parquet(folder / "keyframes.parquet", index=False)
        self.people.to_parquet(folder / "people.parquet", index=False)

    @classmethod
    def load(cls, folder: Path) -> Proposals:
        tables = (pd.read_parquet(folder / f"{name}.parquet") for name in ("keyframes", "people"))
        return cls(read_card(ProposalsCard, folder / CARD), *tables)


class Proposer:
    """Runs each member once on a split, and fuses and judges any choice of them."""

    def __init__(self, prepared: Prepared, lineup: Lineup, settings: ProposeSettings) -> None:
        self._prepared, self._lineup, self._settings = prepared, lineup, settings
        self._found: dict[str, dict[str, pd.DataFrame]] = {}
        self._judged: dict[tuple[str, ...], Verdict] = {}

    def proposals(self, split: str, store: StoreSettings) -> Proposals:
        lineup, settings = self._lineup, self._settings
        people = self._fused(split, lineup.sources)
        if settings.boxes != "truth":
            people = confident(people, self._threshold(lineup.sources), settings.max_people)
        ensemble = None
        if lineup.models:
            ensemble = EnsembleCard(
                members={
                    name: Seat(weight=lineup.weights[name], short_side=source.short_side)
                    for name, source in lineup.models.items()
                },
                threshold=self._threshold(lineup.models),
                fusion_iou=settings.fusion_iou,
                max_people=settings.max_people,
                store=store,
            )
        card = ProposalsCard(origin=lineup.origin, lineup=lineup.identity, ensemble=ensemble)
        return Proposals(card, self._truth(split).keyframes, people)

    def assess(self, split: str, names: Collection[str]) -> Assessment:
        """Of the fusion of these members."""
        return Assessment(self._verdict(split, names), self._threshold(names))

    def _threshold(self, names: Collection[str]) -> float:
        given = self._settings.threshold
        return self._verdict("val", names).best_threshold() if given is None else given

    def _verdict(self, split: str, names: Collection[str]) -> Verdict:
        if (split, *names) not in self._judged:
            self._judged[split, *names] = Verdict.of(self._truth(split), self._fused(split, names))
        return self._judged[split, *names]

    def _fused(self, split: str, names: Collection[str]) -> pd.DataFrame:
        if split not in self._found:
            self._lineup.require_unseen(self._prepared, split)
            asked = self._prepared.dataset.of_split(split), self._settings.every, self._prepared.entries
            self._found[split] = {name: source.boxes(*asked) for name, source in self._lineup.sources.items()}
        tables, weights = [self._found[split][name] for name in names], [self._lineup.weights[name] for name in names]
        return fuse_tables(tables, weights, self._settings.fusion_iou)

    def _truth(self, split: str) -> Dataset:
        truth = self._prepared.dataset.of_split(split).thinned(self._settings.every)
        if truth.boxes.empty:
            raise UserError(f"Nobody is labelled on the {split} keyframes, so there is nothing to score.")
        return truth
