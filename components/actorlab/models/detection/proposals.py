"""Whose boxes `propose` fuses."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import pandas as pd
from pydantic import Field, model_validator

from actorlab.core.artifacts import read_card
from actorlab.core.errors import UserError
from actorlab.core.executor import Executor
from actorlab.core.paths import StoragePath
from actorlab.core.section import Section, fingerprint
from actorlab.data.dataset import Dataset, PreparedDataset
from actorlab.evaluation.detections import DetectionMatches, DetectionMetrics
from actorlab.models.detection.detector import DETECTOR_CARD, DetectorCard
from actorlab.models.detection.ensemble import EnsembleCard, MemberConfig, confident, fuse_tables
from actorlab.models.detection.settings import MemberName
from actorlab.models.detection.sources import FileSource, GroundTruthSource, ImportedSource, ModelSource, ProposalSource
from actorlab.video.store import StoreSettings


class SourceSettings(Section):
    weight: float = Field(1, ge=0, description="The member's weight in box fusion. 0 leaves it out.")
    model: str | None = Field(
        None,
        description="A transformers detector's name or folder, an actorlab detector's folder, or CrowdDet's weights "
        "file.",
    )
    short_side: int | None = Field(
        None, ge=32, description="The short side of the member's input images. `null` uses the model's own."
    )
    file: str | None = Field(None, description="A file of another tool's boxes, as AVA's CSV or MMAction2's pickle.")

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.file and (self.model or self.short_side):
            raise ValueError("a member with a `file` has no `model` or `short_side`")
        return self


class ProposeSettings(Section):
    boxes: Literal["detector", "imported", "truth"] = Field(
        "detector", description="Where person boxes come from: the detectors, imported proposals or the labels."
    )
    every: int = Field(1, ge=1, description="Propose and score on one keyframe in this many.")
    members: dict[MemberName, SourceSettings] = Field(
        {}, description="Further ensemble members by name, and the fusion weights of the trained ones."
    )
    fusion_iou: float = Field(
        0.55, gt=0, lt=1, description="The IoU above which boxes of different members may be fused."
    )
    threshold: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="Keep boxes that score above this. `null` uses the threshold with the best F1 on the validation "
        "videos.",
    )
    max_people: int = Field(500, ge=1, description="The most boxes kept on a keyframe.")

    def active_members(self, trained: Mapping[str, object]) -> dict[str, SourceSettings]:
        """Everyone who has a say, by name."""
        listed = dict.fromkeys(trained, SourceSettings()) | self.members
        return {name: listed[name] for name in sorted(listed) if listed[name].weight}


@dataclass(frozen=True)
class ProposalSources:
    sources: dict[str, ProposalSource]
    weights: dict[str, float]

    @classmethod
    def from_settings(
        cls,
        settings: ProposeSettings,
        trained: Mapping[str, Path],
        root: Path,
        kept: StoragePath,
        spread: Executor = map,
    ) -> ProposalSources:
        """`trained` has each trained member's folder. Other paths start at `root`."""
        if settings.boxes == "truth":
            return cls({"ground truth": GroundTruthSource()}, {"ground truth": 1})
        if settings.boxes == "imported":
            return cls({"imported proposals": ImportedSource()}, {"imported proposals": 1})
        roll = settings.active_members(trained)
        if not roll:
            raise UserError(
                "There is no detector to propose with. Name one to train in detector.members, or a ready one, as in "
                "`propose.members.detr.model=facebook/detr-resnet-50`."
            )
        sources = {name: _source(name, own, trained.get(name), root, kept, spread) for name, own in roll.items()}
        return cls(sources, {name: own.weight for name, own in roll.items()})

    @classmethod
    def from_ensemble(cls, card: EnsembleCard, folder: Path, kept: StoragePath, spread: Executor) -> ProposalSources:
        """The detectors that a registered model carries."""
        seats = card.members.items()
        sources: dict[str, ProposalSource] = {
            name: ModelSource(name, folder / name, seat.short_side, kept, spread) for name, seat in seats
        }
        return cls(sources, {name: seat.weight for name, seat in seats})

    @property
    def origin(self) -> str:
        return " + ".join(self.sources)

    @property
    def identity(self) -> str:
        return fingerprint({name: source.identity for name, source in self.sources.items()})

    @property
    def models(self) -> dict[str, ModelSource]:
        """The members that can run on new video."""
        return {name: source for name, source in self.sources.items() if isinstance(source, ModelSource)}

    def require_unseen(self, prepared: PreparedDataset, split: str) -> None:
        """A detector that is named by its folder may come from another split of this data."""
        for name, source in self.models.items():
            if isinstance(source.model, Path) and (source.model / DETECTOR_CARD).exists():
                seen = read_card(DetectorCard, source.model / DETECTOR_CARD).training_videos
                prepared.require_unseen(seen, split, f"The detector {name}")


def _source(
    name: str, own: SourceSettings, folder: Path | None, root: Path, kept: StoragePath, spread: Executor
) -> ProposalSource:
    if folder:
        return ModelSource(name, folder, own.short_side, kept, spread)
    path = root / Path(own.file or own.model or "").expanduser()
    if own.file:
        if not path.is_file():
            raise UserError(f"propose.members.{name}.file: there is no file {path}.")
        return FileSource(path)
    assert own.model, "the settings have checked that each member is trained or names its source"
    return ModelSource(name, path if path.exists() else own.model, own.short_side, kept, spread)


# JOINED: The boxes that an action model is scored on.

PROPOSALS_CARD = "proposals.json"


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
        (folder / PROPOSALS_CARD).write_text(self.card.model_dump_json(indent=2), encoding="utf-8")
        self.keyframes.to_parquet(folder / "keyframes.parquet", index=False)
        self.people.to_parquet(folder / "people.parquet", index=False)

    @classmethod
    def load(cls, folder: Path) -> Proposals:
        tables = (pd.read_parquet(folder / f"{name}.parquet") for name in ("keyframes", "people"))
        return cls(read_card(ProposalsCard, folder / PROPOSALS_CARD), *tables)


class Proposer:
    """Runs each member once on a split, and fuses and judges any choice of them."""

    def __init__(self, prepared: PreparedDataset, lineup: ProposalSources, settings: ProposeSettings) -> None:
        self._prepared, self._lineup, self._settings = prepared, lineup, settings
        self._found: dict[str, dict[str, pd.DataFrame]] = {}
        self._judged: dict[tuple[str, ...], DetectionMatches] = {}

    def proposals(self, split: str, store: StoreSettings) -> Proposals:
        lineup, settings = self._lineup, self._settings
        people = self._fused(split, lineup.sources)
        if settings.boxes != "truth":
            people = confident(people, self._threshold(lineup.sources), settings.max_people)
        ensemble = None
        if lineup.models:
            ensemble = EnsembleCard(
                members={
                    name: MemberConfig(weight=lineup.weights[name], short_side=source.short_side)
                    for name, source in lineup.models.items()
                },
                threshold=self._threshold(lineup.models),
                fusion_iou=settings.fusion_iou,
                max_people=settings.max_people,
                store=store,
            )
        card = ProposalsCard(origin=lineup.origin, lineup=lineup.identity, ensemble=ensemble)
        return Proposals(card, self._truth(split).keyframes, people)

    def assess(self, split: str, names: Collection[str]) -> DetectionMetrics:
        """Of the fusion of these members."""
        return DetectionMetrics(self._verdict(split, names), self._threshold(names))

    def _threshold(self, names: Collection[str]) -> float:
        given = self._settings.threshold
        return self._verdict("val", names).best_threshold() if given is None else given

    def _verdict(self, split: str, names: Collection[str]) -> DetectionMatches:
        if (split, *names) not in self._judged:
            self._judged[split, *names] = DetectionMatches.of(self._truth(split), self._fused(split, names))
        return self._judged[split, *names]

    def _fused(self, split: str, names: Collection[str]) -> pd.DataFrame:
        if split not in self._found:
            self._lineup.require_unseen(self._prepared, split)
            asked = self._prepared.dataset.of_split(split), self._settings.every, self._prepared.entries
            self._found[split] = {name: source.boxes(*asked) for name, source in self._lineup.sources.items()}
        tables, weights = [self._found[split][name] for name in names], [self._lineup.weights[name] for name in names]
        return fuse_tables(tables, weights, self._settings.fusion_iou)

    def _truth(self, split: str) -> Dataset:
        truth = self._prepared.dataset.of_split(split).subsample(self._settings.every)
        if truth.boxes.empty:
            raise UserError(f"Nobody is labelled on the {split} keyframes, so there is nothing to score.")
        return truth
