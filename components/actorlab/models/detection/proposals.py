"""Proposals: the person boxes that an action model is scored on, fused from one or more sources."""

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
from actorlab.models.detection.ensemble import EnsembleCard, MemberConfig, filter_detections, fuse_tables
from actorlab.models.detection.settings import MemberName
from actorlab.models.detection.sources import FileSource, GroundTruthSource, ImportedSource, ModelSource, ProposalSource
from actorlab.video.store import StoreSettings

PROPOSALS_CARD = "proposals.json"


class SourceSettings(Section):
    """One member of the fusion: its weight and, unless it is trained here, the model or file that gives its boxes."""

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
            raise ValueError("a member with a `file` cannot also have a `model` or a `short_side`")
        return self


class ProposeSettings(Section):
    """The `propose` section of the settings: where boxes come from, and how they are fused and filtered."""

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
        """Return the trained and the listed members whose weight is above 0, sorted by name."""
        listed = dict.fromkeys(trained, SourceSettings()) | self.members
        return {name: listed[name] for name in sorted(listed) if listed[name].weight}


@dataclass(frozen=True)
class ProposalSources:
    """The sources whose boxes are fused, and their weights, both by member name."""

    sources: dict[str, ProposalSource]
    weights: dict[str, float]

    @classmethod
    def from_settings(
        cls,
        settings: ProposeSettings,
        trained: Mapping[str, Path],
        root: Path,
        cache_dir: StoragePath,
        executor: Executor = map,
    ) -> ProposalSources:
        """Build the sources that the settings ask for.

        `trained` holds each trained member's folder, and other paths are relative to `root`. Models cache their
        detections in `cache_dir`.
        """
        if settings.boxes == "truth":
            return cls({"ground truth": GroundTruthSource()}, {"ground truth": 1})
        if settings.boxes == "imported":
            return cls({"imported proposals": ImportedSource()}, {"imported proposals": 1})
        active = settings.active_members(trained)
        if not active:
            raise UserError(
                "There is no detector to propose with. Add one to train to detector.members, or name a pretrained one, "
                "as in `propose.members.detr.model=facebook/detr-resnet-50`."
            )
        sources = {
            name: _member_source(name, member, trained.get(name), root, cache_dir, executor)
            for name, member in active.items()
        }
        return cls(sources, {name: member.weight for name, member in active.items()})

    @classmethod
    def from_ensemble(
        cls, card: EnsembleCard, folder: Path, cache_dir: StoragePath, executor: Executor
    ) -> ProposalSources:
        """Build the sources from the ensemble that a registered model carries in `folder`."""
        members = card.members.items()
        sources: dict[str, ProposalSource] = {
            name: ModelSource(name, folder / name, member.short_side, cache_dir, executor) for name, member in members
        }
        return cls(sources, {name: member.weight for name, member in members})

    @property
    def origin(self) -> str:
        """The members' names, joined for reports."""
        return " + ".join(self.sources)

    @property
    def identity(self) -> str:
        """A hash that changes whenever any member's boxes on the same data may change."""
        return fingerprint({name: source.identity for name, source in self.sources.items()})

    @property
    def models(self) -> dict[str, ModelSource]:
        """The members that can run on new video."""
        return {name: source for name, source in self.sources.items() if isinstance(source, ModelSource)}

    def require_unseen(self, prepared: PreparedDataset, split: str) -> None:
        """Refuse a detector that was trained on videos of this split.

        A detector that is named by its folder may have been trained on a different split of the same data.
        """
        for name, source in self.models.items():
            if isinstance(source.model, Path) and (source.model / DETECTOR_CARD).exists():
                seen = read_card(DetectorCard, source.model / DETECTOR_CARD).training_videos
                prepared.require_unseen(seen, split, f"The detector {name}")


def _member_source(
    name: str, member: SourceSettings, folder: Path | None, root: Path, cache_dir: StoragePath, executor: Executor
) -> ProposalSource:
    if folder:
        return ModelSource(name, folder, member.short_side, cache_dir, executor)
    path = root / Path(member.file or member.model or "").expanduser()
    if member.file:
        if not path.is_file():
            raise UserError(f"propose.members.{name}.file names {path}, but there is no such file.")
        return FileSource(path)
    assert member.model, "the settings have checked that each member is trained or names its source"
    return ModelSource(name, path if path.exists() else member.model, member.short_side, cache_dir, executor)


class ProposalsCard(Section):
    """The file that records where a set of proposals came from."""

    format_version: int = 1
    origin: str
    lineup: str  # the `identity` of the `ProposalSources`
    ensemble: EnsembleCard | None  # the members that can run on new video, with a threshold chosen for them alone


@dataclass(frozen=True)
class Proposals:
    """The proposed boxes of one split.

    `keyframes` lists every keyframe that was searched. Nobody was found on one that has no row in `people`.
    """

    card: ProposalsCard
    keyframes: pd.DataFrame
    people: pd.DataFrame

    def save(self, folder: Path) -> None:
        """Write the card and both tables to a new folder."""
        folder.mkdir()
        (folder / PROPOSALS_CARD).write_text(self.card.model_dump_json(indent=2), encoding="utf-8")
        self.keyframes.to_parquet(folder / "keyframes.parquet", index=False)
        self.people.to_parquet(folder / "people.parquet", index=False)

    @classmethod
    def load(cls, folder: Path) -> Proposals:
        """Read a folder that `save` wrote."""
        tables = (pd.read_parquet(folder / f"{name}.parquet") for name in ("keyframes", "people"))
        return cls(read_card(ProposalsCard, folder / PROPOSALS_CARD), *tables)


class Proposer:
    """Runs each member once on a split, and fuses and evaluates any subset of the members."""

    def __init__(self, prepared: PreparedDataset, members: ProposalSources, settings: ProposeSettings) -> None:
        self._prepared, self._members, self._settings = prepared, members, settings
        self._detections: dict[str, dict[str, pd.DataFrame]] = {}
        self._matches: dict[tuple[str, ...], DetectionMatches] = {}

    def proposals(self, split: str, store: StoreSettings) -> Proposals:
        """Return the fused and filtered boxes of all members on a split."""
        members, settings = self._members, self._settings
        people = self._fused(split, members.sources)
        if settings.boxes != "truth":
            people = filter_detections(people, self._threshold(members.sources), settings.max_people)
        ensemble = None
        if members.models:
            ensemble = EnsembleCard(
                members={
                    name: MemberConfig(weight=members.weights[name], short_side=source.short_side)
                    for name, source in members.models.items()
                },
                threshold=self._threshold(members.models),
                fusion_iou=settings.fusion_iou,
                max_people=settings.max_people,
                store=store,
            )
        card = ProposalsCard(origin=members.origin, lineup=members.identity, ensemble=ensemble)
        return Proposals(card, self._truth(split).keyframes, people)

    def assess(self, split: str, names: Collection[str]) -> DetectionMetrics:
        """Return the detection metrics of the fusion of the named members on a split."""
        return DetectionMetrics(self._match(split, names), self._threshold(names))

    def _threshold(self, names: Collection[str]) -> float:
        given = self._settings.threshold
        return self._match("val", names).best_threshold() if given is None else given

    def _match(self, split: str, names: Collection[str]) -> DetectionMatches:
        if (split, *names) not in self._matches:
            self._matches[split, *names] = DetectionMatches.of(self._truth(split), self._fused(split, names))
        return self._matches[split, *names]

    def _fused(self, split: str, names: Collection[str]) -> pd.DataFrame:
        if split not in self._detections:
            self._members.require_unseen(self._prepared, split)
            arguments = self._prepared.dataset.of_split(split), self._settings.every, self._prepared.entries
            self._detections[split] = {name: source.boxes(*arguments) for name, source in self._members.sources.items()}
        tables = [self._detections[split][name] for name in names]
        weights = [self._members.weights[name] for name in names]
        return fuse_tables(tables, weights, self._settings.fusion_iou)

    def _truth(self, split: str) -> Dataset:
        truth = self._prepared.dataset.of_split(split).subsample(self._settings.every)
        if truth.boxes.empty:
            raise UserError(f"Nobody is labelled on the {split} keyframes, so there is nothing to score.")
        return truth
