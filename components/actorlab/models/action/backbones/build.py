"""The kinds of backbone, their settings, and how one is built.

To add a kind, write a `Backbone` subclass in this package. Then, in this file, give it a name in `Kind`, an entry in
`KINDS`, and any settings of its own in `BackboneSettings`.
"""

import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator
from torch import nn
from torch.utils.checkpoint import checkpoint

from actorlab.core.errors import UserError
from actorlab.core.section import Section
from actorlab.models.action.backbones.base import Backbone, BackboneSpec
from actorlab.models.action.backbones.custom import import_backbone_class, read_backbone_code
from actorlab.models.action.backbones.hub import HubFrames, TimmFrames, VideoMAE, VJepa2, is_timm_model, read_hub_spec
from actorlab.models.action.backbones.inflated import InflatedResNet
from actorlab.models.action.backbones.joined import JoinedBackbone, members_of
from actorlab.models.action.backbones.resnet3d import I3D, SlowFast
from actorlab.models.action.backbones.video_language import Siglip, XClip

MemberKind = Literal["inflated", "videomae", "vjepa2", "xclip", "siglip", "frames"]
Kind = Literal[MemberKind, "i3d", "slowfast", "joined", "custom"]
# Starting weights fit a backbone only if these settings are the same.
ARCHITECTURE_SETTINGS = {"kind", "name", "temporal_kernels", "depth", "non_local", "options", "members"}


class JoinedMemberSettings(Section):
    """One member of a joined backbone."""

    kind: MemberKind = Field("frames", description="The member's architecture.")
    name: str = Field("facebook/dinov2-base", description="Its timm model, or its transformers model or folder.")
    frames: int | None = Field(
        None, ge=1, description="The number of the clip's frames that it reads, evenly spaced. `null` reads all."
    )


class BackboneSettings(Section):
    """The `action.backbone` settings."""

    added_later = ("alpha", "members", "lora_rank")

    kind: Kind = Field("inflated", description="The backbone's architecture.")
    name: str = Field(
        "resnet50.a1_in1k",
        description="A timm model, a transformers model or folder, or a custom backbone's `module:Class`.",
    )
    pretrained: bool = Field(
        True, description="Start from pretrained weights. `i3d` and `slowfast` get theirs from `action.start_from`."
    )
    temporal_kernels: tuple[int, int, int, int, int] = Field(
        (1, 3, 3, 3, 3),
        description="For `inflated`: the temporal kernel size of the stem, and of the blocks in each of the four "
        "stages.",
    )
    halve_time: bool = Field(
        True, description="For `inflated`: max-pool pairs of frames after the first stage, as I3D does."
    )
    dilate: bool = Field(
        False, description="Dilate a ResNet's last stage to keep it at 1/16 resolution, as the papers do."
    )
    depth: Literal[50, 101] = Field(50, description="For `i3d` and `slowfast`: the ResNet's depth.")
    non_local: bool = Field(False, description="For `i3d` and `slowfast`: add non-local blocks.")
    alpha: int | None = Field(
        None,
        ge=1,
        description="For `slowfast`: the number of fast frames for each slow one. `null` uses the value of the "
        "starting weights, or 4.",
    )
    options: dict[str, JsonValue] = Field({}, description="For `custom`: keyword arguments for your backbone's class.")
    members: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], JoinedMemberSettings] = Field(
        {}, description="For `joined`: the backbones whose features are concatenated, by name."
    )
    frozen_stages: int | Literal["all"] = Field(
        0, description="The number of stages that do not train. With `all`, features are computed once and cached."
    )
    lora_rank: int = Field(
        0, ge=0, description="Train LoRA adapters of this rank in place of the backbone's weights. 0 uses none."
    )
    layer_decay: float = Field(
        1, gt=0, le=1, description="Each stage's learning rate, as a fraction of the next stage's."
    )
    checkpointing: bool = Field(
        False, description="Recompute each stage's activations in the backward pass, to save memory."
    )

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        ignored = {key for kind in KINDS.values() for key in kind.settings} - set(KINDS[self.kind].settings)
        for key, field in type(self).model_fields.items():
            if key in ignored and getattr(self, key) != field.default:
                raise ValueError(f"a backbone of kind {self.kind} does not read `{key}`")
        if self.frozen_stages != "all" and self.frozen_stages < 0:
            raise ValueError("frozen_stages must be 0 or more, or `all`")
        if self.frozen_stages == "all" and self.lora_rank:
            raise ValueError("lora_rank adapts the stages that are not frozen, so frozen_stages cannot be `all`")
        if self.kind == "joined" and not self.members:
            raise ValueError("a joined backbone needs `members`")
        if taken := [name for name in self.members if hasattr(nn.ModuleDict(), name)]:
            raise ValueError(f"a member cannot be called {taken[0]}, as torch's modules use that name")
        return self

    def member_settings(self) -> dict[str, BackboneSettings]:
        """Return the settings of a joined backbone's members, in the order of their channels."""
        shared = self.model_dump(include={"pretrained", "frozen_stages", "checkpointing"})
        members = sorted(self.members.items())
        return {name: BackboneSettings(kind=one.kind, name=one.name, **shared) for name, one in members}

    @property
    def parts(self) -> list[BackboneSettings]:
        """The settings of a joined backbone's members, or else these settings alone."""
        return list(self.member_settings().values()) or [self]


@dataclass(frozen=True)
class BackboneKind:
    """How one kind of backbone is configured and built."""

    settings: tuple[str, ...]  # those that it reads, of the ones that not all kinds read
    # Takes the arguments of `build_backbone`. The root is None unless pretrained weights are to be loaded.
    build: Callable[[BackboneSettings, BackboneSpec, int, Path | None], Backbone]
    resolve_spec: Callable[[BackboneSettings, Path], BackboneSpec] = lambda settings, root: BackboneSpec()
    compilable: bool = False  # whether training may pass it to torch.compile


def _build_inflated(settings: BackboneSettings, spec: BackboneSpec, frames: int, root: Path | None) -> Backbone:
    options = settings.model_dump(include={"temporal_kernels", "halve_time", "dilate"})
    # Without pretrained statistics there is nothing to preserve, and the residual scales start at zero.
    return InflatedResNet(settings.name, frames, download=bool(root), train_norms=not settings.pretrained, **options)


def _build_resnet3d(settings: BackboneSettings, spec: BackboneSpec, frames: int, root: Path | None) -> Backbone:
    network = I3D if settings.kind == "i3d" else SlowFast
    return network(spec, frames, settings.depth, settings.dilate, settings.non_local)


def _resnet3d_spec(settings: BackboneSettings, root: Path) -> BackboneSpec:
    if settings.pretrained:
        raise UserError(
            f"A pretrained {settings.kind} backbone needs action.start_from to name its weights. "
            "To train from random weights, set action.backbone.pretrained to false."
        )
    alpha = settings.alpha or BackboneSpec().alpha
    return BackboneSpec(alpha=alpha, lateral_span=7 if (settings.depth, alpha) == (50, 4) else 5)


def _hub_kind(network: Callable[[BackboneSpec, str | None, int], Backbone]) -> BackboneKind:
    def build(settings: BackboneSettings, spec: BackboneSpec, frames: int, root: Path | None) -> Backbone:
        return network(spec, hub_source(settings, root) if root else None, frames)

    return BackboneKind(("name",), build, _hub_spec)


def _hub_spec(settings: BackboneSettings, root: Path) -> BackboneSpec:
    return read_hub_spec(hub_source(settings, root))


def hub_source(settings: BackboneSettings, root: Path) -> str:
    """Return the folder under `root` that the settings name, if there is one, and otherwise the name on the hub."""
    return str(root / settings.name) if (root / settings.name).is_dir() else settings.name


def _build_frames(settings: BackboneSettings, spec: BackboneSpec, frames: int, root: Path | None) -> Backbone:
    if is_timm_model(settings.name):
        return TimmFrames(settings.name, download=bool(root))
    return HubFrames(spec, hub_source(settings, root) if root else None)


def _frames_spec(settings: BackboneSettings, root: Path) -> BackboneSpec:
    return BackboneSpec() if is_timm_model(settings.name) else _hub_spec(settings, root)


def _build_joined(settings: BackboneSettings, spec: BackboneSpec, frames: int, root: Path | None) -> Backbone:
    shares = {name: member.frames or frames for name, member in settings.members.items()}
    if (most := max(shares.values())) > frames:
        raise UserError(f"A member of action.backbone reads {most} frames, but clip.frames is {frames}.")
    members = settings.member_settings().items()
    return JoinedBackbone(
        {name: build_backbone(one, spec.members[name], shares[name], root) for name, one in members}, shares
    )


def _joined_spec(settings: BackboneSettings, root: Path) -> BackboneSpec:
    members = settings.member_settings().items()
    return BackboneSpec(members={name: resolve_backbone_spec(one, root) for name, one in members})


def _build_custom(settings: BackboneSettings, spec: BackboneSpec, frames: int, root: Path | None) -> Backbone:
    custom = import_backbone_class(settings.name, spec.code)
    try:
        return custom(frames=frames, pretrained=bool(root), **settings.options)
    except TypeError as error:
        raise UserError(
            f"Cannot call {settings.name} with `frames`, `pretrained` and action.backbone.options: {error}"
        ) from error


def _custom_spec(settings: BackboneSettings, root: Path) -> BackboneSpec:
    return BackboneSpec(code=read_backbone_code(settings.name, root))


KINDS: dict[Kind, BackboneKind] = {
    "inflated": BackboneKind(("name", "temporal_kernels", "halve_time", "dilate"), _build_inflated, compilable=True),
    "i3d": BackboneKind(("dilate", "depth", "non_local"), _build_resnet3d, _resnet3d_spec, compilable=True),
    "slowfast": BackboneKind(
        ("dilate", "depth", "non_local", "alpha"), _build_resnet3d, _resnet3d_spec, compilable=True
    ),
    "videomae": _hub_kind(VideoMAE),
    "vjepa2": _hub_kind(VJepa2),
    "xclip": _hub_kind(XClip),
    "siglip": _hub_kind(Siglip),
    "frames": BackboneKind(("name",), _build_frames, _frames_spec),
    "joined": BackboneKind(("members",), _build_joined, _joined_spec),
    "custom": BackboneKind(("name", "options"), _build_custom, _custom_spec),
}


def resolve_backbone_spec(settings: BackboneSettings, root: Path) -> BackboneSpec:
    """Work out the spec of a backbone that does not start from another model. Paths are relative to `root`."""
    return KINDS[settings.kind].resolve_spec(settings, root)


def build_backbone(settings: BackboneSettings, spec: BackboneSpec, frames: int, root: Path | None) -> Backbone:
    """Build a backbone for clips of `frames` frames, with its stages frozen or checkpointed as the settings say.

    Pretrained weights are looked for under `root` and then on the hub. Pass None if other weights will be loaded.
    """
    backbone = KINDS[settings.kind].build(settings, spec, frames, root if settings.pretrained else None)
    if not isinstance(backbone, Backbone) or not all(hasattr(backbone, name) for name in ("width", "stride", "stages")):
        raise UserError(f"{settings.name} must be an actorlab.backbone.Backbone that sets width, stride and stages.")
    if isinstance(backbone, JoinedBackbone):  # each member was built by this function
        return backbone
    frozen = len(backbone.stages) if settings.frozen_stages == "all" else settings.frozen_stages
    if frozen > len(backbone.stages):
        raise UserError(
            f"action.backbone.frozen_stages is {frozen}, but this backbone has {len(backbone.stages)} stages."
        )
    for parameter, stage in _parameter_stages(backbone).items():
        if stage < frozen or settings.frozen_stages == "all":
            parameter.requires_grad_(False)
    for module in backbone.stages[frozen:] if settings.checkpointing else ():
        module.forward = partial(checkpoint, module.forward, use_reentrant=False)
    return backbone


def stages_above(backbone: Backbone) -> dict[str, int]:
    """Map each parameter's name to the number of stages that come after its own."""
    above = {
        parameter: max(0, len(member.stages) - 1 - stage)
        for member in members_of(backbone)
        for parameter, stage in _parameter_stages(member).items()
    }
    return {name: above[parameter] for name, parameter in backbone.named_parameters()}


def _parameter_stages(backbone: Backbone) -> dict[nn.Parameter, int]:
    """Map each parameter to its stage. One that is in no stage goes with the stage declared before it."""
    owner: dict[nn.Parameter, int] = {one: n for n, stage in enumerate(backbone.stages) for one in stage.parameters()}
    stages, latest = {}, 0
    for parameter in backbone.parameters():
        stages[parameter] = latest = owner.get(parameter, latest)
    return stages


def installed_source(settings: BackboneSettings, code: Mapping[str, str]) -> str:
    """Return the source of an installed custom backbone, which its card does not hold. It is empty for any other."""
    if settings.kind != "custom" or code:
        return ""
    return inspect.getsource(sys.modules[import_backbone_class(settings.name, code).__module__])
