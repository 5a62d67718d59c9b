"""The card of an export, `export.json`. docs/export.md explains each field."""

from typing import Literal

from actorlab.core.section import Section

EXPORT_CARD = "export.json"


class ExportedMember(Section):
    """One detector's graph. A frame is resized to `size` if that is given, and otherwise by the two side limits."""

    file: str
    weight: float
    short_side: int | None = None
    max_long_side: int | None = None
    size: tuple[int, int] | None = None  # width and height
    difference: float  # the largest difference from PyTorch that the check found


class ExportedDetector(Section):
    """The ensemble of detectors, and how their boxes are fused and filtered."""

    members: dict[str, ExportedMember]
    min_score: float
    fusion_iou: float
    threshold: float
    max_people: int


class ExportedView(Section):
    """One view of a clip. The probabilities of all views are averaged."""

    size: int
    flip: bool


class ExportedWindow(Section):
    """The shape of a context input, which holds people's features from the seconds around a keyframe."""

    offsets: tuple[int, ...]
    people: int
    width: int


class ExportedClipGraph(Section):
    """A graph that takes one keyframe's clip, and how to prepare its inputs."""

    file: str
    actor: Literal["crop", "roi"]
    inputs: tuple[str, ...]
    frame_offsets: tuple[float, ...]
    box_expansion: tuple[float, float]
    looks: tuple[ExportedView, ...]
    max_aspect: float
    difference: float


class ExportedBank(ExportedWindow):
    """The feature bank input, and the first-stage graph that computes its features."""

    threshold: float
    first_stage: ExportedClipGraph


class ExportedActionModel(ExportedClipGraph):
    """The action model's graph, with its context inputs."""

    mirrored_classes: tuple[int, ...]
    bank: ExportedBank | None
    memory: ExportedWindow | None


class ExportCard(Section):
    """The contents of `export.json`."""

    format_version: int = 1
    classes: tuple[str, ...]
    class_ids: tuple[int | None, ...]
    thresholds: tuple[float, ...]
    max_short_side: int | None
    detector: ExportedDetector
    action: ExportedActionModel | None
    not_in_graphs: dict[str, str]
    files: tuple[str, ...]

    @property
    def graphs(self) -> list[ExportedMember | ExportedClipGraph]:
        """Every graph of the export: the detectors, any first stage, and the action model."""
        first_stage = self.action.bank.first_stage if self.action and self.action.bank else None
        return [*self.detector.members.values(), *filter(None, (first_stage, self.action))]
