"""Whose boxes `propose` fuses."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from actorlab.core.errors import UserError
from actorlab.core.places import Place
from actorlab.core.section import Section, fingerprint
from actorlab.core.spread import Spread
from actorlab.data.prepared import Prepared
from actorlab.models.detection.ensemble import EnsembleCard
from actorlab.models.detection.members import MemberName
from actorlab.models.detection.saved import DETECTOR_CARD, DetectorCard
from actorlab.models.detection.sources import FileSource, ImportedSource, ModelSource, Source, TrueSource
from actorlab.models.weights import read_card


class SourceSettings(Section):
    weight: float = Field(1, ge=0, description="Its say in the fusion; 0 leaves it out")
    model: str | None = Field(None, description="A transformers detector's name or folder, ours, or CrowdDet's file")
    short_side: int | None = Field(None, ge=32, description="Of the pictures that it sees; null keeps its own choice")
    file: str | None = Field(None, description="Another tool's boxes, as AVA's CSV or MMAction2's pickle")

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.file and (self.model or self.short_side):
            raise ValueError("a member with a `file` has no `model` or `short_side`")
        return self


class ProposeSettings(Section):
    boxes: Literal["detector", "imported", "truth"] = Field("detector", description="`detector`, `imported` or `truth`")
    every: int = Field(1, ge=1, description="Score one keyframe in this many")
    members: dict[MemberName, SourceSettings] = Field(
        {}, description="Members beside the trained ones, and the weights of those"
    )
    fusion_iou: float = Field(0.55, gt=0, lt=1, description="Two members' boxes may fuse above this overlap")
    threshold: float | None = Field(None, ge=0, lt=1, description="Boxes score above this; null: the best F1 on val")
    max_people: int = Field(500, ge=1, description="The most boxes kept on a keyframe")

    def roll(self, trained: Mapping[str, object]) -> dict[str, SourceSettings]:
        """Everyone who has a say, by name."""
        listed = dict.fromkeys(trained, SourceSettings()) | self.members
        return {name: listed[name] for name in sorted(listed) if listed[name].weight}


@dataclass(frozen=True)
class Lineup:
    sources: dict[str, Source]
    weights: dict[str, float]

    @classmethod
    def of(
        cls, settings: ProposeSettings, trained: Mapping[str, Path], root: Path, kept: Place, spread: Spread = map
    ) -> Lineup:
        """`trained` has each trained member's folder. Other paths start at `root`."""
        if settings.boxes == "truth":
            return cls({"ground truth": TrueSource()}, {"ground truth": 1})
        if settings.boxes == "imported":
            return cls({"imported proposals": ImportedSource()}, {"imported proposals": 1})
        roll = settings.roll(trained)
        if not roll:
            raise UserError(
                "There is no detector to propose with. Name one to train in detector.members, or a ready one, as in "
                "`propose.members.detr.model=facebook/detr-resnet-50`."
            )
        sources = {name: _source(name, own, trained.get(name), root, kept, spread) for name, own in roll.items()}
        return cls(sources, {name: own.weight for name, own in roll.items()})

    @classmethod
    def of_ensemble(cls, card: EnsembleCard, folder: Path, kept: Place, spread: Spread) -> Lineup:
        """The detectors that a registered model carries."""
        seats = card.members.items()
        sources: dict[str, Source] = {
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

    def require_unseen(self, prepared: Prepared, split: str) -> None:
        """A detector that is named by its folder may come from another split of this data."""
        for name, source in self.models.items():
            if isinstance(source.model, Path) and (source.model / DETECTOR_CARD).exists():
                seen = read_card(DetectorCard, source.model / DETECTOR_CARD).training_videos
                prepared.require_unseen(seen, split, f"The detector {name}")


def _source(name: str, own: SourceSettings, folder: Path | None, root: Path, kept: Place, spread: Spread) -> Source:
    if folder:
        return ModelSource(name, folder, own.short_side, kept, spread)
    path = root / Path(own.file or own.model or "").expanduser()
    if own.file:
        if not path.is_file():
            raise UserError(f"propose.members.{name}.file: there is no file {path}.")
        return FileSource(path)
    assert own.model, "the settings have checked that each member is trained or names its source"
    return ModelSource(name, path if path.exists() else own.model, own.short_side, kept, spread)
