"""What an export says about itself. docs/export.md explains each field."""

from typing import Literal

from actorlab.core.section import Section

EXPORT_CARD = "export.json"


class ExportedMember(Section):
    """A picture is resized to `size` if that is given, and otherwise by its sides."""

    file: str
    weight: float
    short_side: int | None = None
    max_long_side: int | None = None
    size: tuple[int, int] | None = None  # width and height
    difference: float  # the largest from PyTorch that the check found


class ExportedDetector(Section):
    members: dict[str, ExportedMember]
    min_score: float
    fusion_iou: float
    threshold: float
    max_people: int


class ExportedView(Section):
    size: int
    flip: bool


class ExportedWindow(Section):
    """The people of the seconds around a keyframe."""

    offsets: tuple[int, ...]
    people: int
    width: int


class ExportedClipGraph(Section):
    file: str
    actor: Literal["crop", "roi"]
    inputs: tuple[str, ...]
    frame_offsets: tuple[float, ...]
    box_expansion: tuple[float, float]
    looks: tuple[ExportedView, ...]
    max_aspect: float
    difference: float


class ExportedBank(ExportedWindow):
    threshold: float
    first_stage: ExportedClipGraph


class ExportedActionModel(ExportedClipGraph):
    mirrored_classes: tuple[int, ...]
    bank: ExportedBank | None
    memory: ExportedWindow | None


class ExportCard(Section):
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
        first_stage = self.action.bank.first_stage if self.action and self.action.bank else None
        return [*self.detector.members.values(), *filter(None, (first_stage, self.action))]
