"""What an export says about itself. docs/export.md explains each field."""

from typing import Literal

from actorlab.core.section import Section

EXPORT_CARD = "export.json"


class MemberGraph(Section):
    """A picture is resized to `size` if that is given, and otherwise by its sides."""

    file: str
    weight: float
    short_side: int | None = None
    max_long_side: int | None = None
    size: tuple[int, int] | None = None  # width and height
    difference: float  # the largest from PyTorch that the check found


class Detector(Section):
    members: dict[str, MemberGraph]
    min_score: float
    fusion_iou: float
    threshold: float
    max_people: int


class Look(Section):
    size: int
    flip: bool


class Window(Section):
    """The people of the seconds around a keyframe."""

    offsets: tuple[int, ...]
    people: int
    width: int


class PixelGraph(Section):
    file: str
    actor: Literal["crop", "roi"]
    inputs: tuple[str, ...]
    frame_offsets: tuple[float, ...]
    box_expansion: tuple[float, float]
    looks: tuple[Look, ...]
    max_aspect: float
    difference: float


class Bank(Window):
    threshold: float
    first_stage: PixelGraph


class Action(PixelGraph):
    mirrored_classes: tuple[int, ...]
    bank: Bank | None
    memory: Window | None


class ExportCard(Section):
    format_version: int = 1
    classes: tuple[str, ...]
    class_ids: tuple[int | None, ...]
    thresholds: tuple[float, ...]
    max_short_side: int | None
    detector: Detector
    action: Action | None
    not_in_graphs: dict[str, str]
    files: tuple[str, ...]

    @property
    def graphs(self) -> list[MemberGraph | PixelGraph]:
        first_stage = self.action.bank.first_stage if self.action and self.action.bank else None
        return [*self.detector.members.values(), *filter(None, (first_stage, self.action))]
