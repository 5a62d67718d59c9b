"""From settings to a backbone that is frozen, rated and recomputed as they say.

timm takes two seconds to import, so it waits until a backbone is wanted.
"""

from functools import partial
from pathlib import Path

from torch import nn
from torch.utils.checkpoint import checkpoint

from actorlab.core.errors import UserError
from actorlab.models.action.backbones.base import Backbone, BackboneSettings, BackboneSpec
from actorlab.models.action.backbones.custom import find_class, read_backbone_code
from actorlab.models.action.backbones.resnet3d import I3D, SlowFast


def resolve_backbone_spec(settings: BackboneSettings, root: Path) -> BackboneSpec:
    """For a backbone that does not start from another model. Paths start at `root`."""
    from actorlab.models.action.backbones.hub import hub_blueprint, is_timm

    if settings.kind == "custom":
        return BackboneSpec(code=read_backbone_code(settings.name, root))
    if settings.kind in ("videomae", "frames") and not is_timm(settings):
        return hub_blueprint(_hub_source(settings, root))
    if settings.kind in ("i3d", "slowfast") and settings.pretrained:
        raise UserError(
            f"A pretrained {settings.kind} backbone needs action.start_from to name its weights. "
            "To train from random weights, set action.backbone.pretrained to false."
        )
    alpha = settings.alpha or BackboneSpec().alpha
    return BackboneSpec(alpha=alpha, lateral_span=7 if (settings.depth, alpha) == (50, 4) else 5)


def build_backbone(settings: BackboneSettings, blueprint: BackboneSpec, frames: int, root: Path | None) -> Backbone:
    """`root` is where pretrained weights are looked for, before the hub. It is None if others will be loaded."""
    backbone = _of_kind(settings, blueprint, frames, root if settings.pretrained else None)
    if not isinstance(backbone, Backbone) or not all(hasattr(backbone, name) for name in ("width", "stride", "stages")):
        raise UserError(f"{settings.name} must be an actorlab.backbone.Backbone that sets width, stride and stages.")
    frozen = len(backbone.stages) if settings.frozen_stages == "all" else settings.frozen_stages
    if frozen > len(backbone.stages):
        raise UserError(f"frozen_stages is {frozen}, but this backbone has {len(backbone.stages)} stages.")
    for name, stage in stage_numbers(backbone).items():
        if stage < frozen or settings.frozen_stages == "all":
            backbone.get_parameter(name).requires_grad_(False)
    for module in backbone.stages[frozen:] if settings.checkpointing else ():
        module.forward = partial(checkpoint, module.forward, use_reentrant=False)
    return backbone


def stage_numbers(backbone: Backbone) -> dict[str, int]:
    """Each parameter's stage. One that is in none, such as an embedding, goes with the stage declared before it."""
    owner: dict[nn.Parameter, int] = {one: n for n, stage in enumerate(backbone.stages) for one in stage.parameters()}
    numbers, latest = {}, 0
    for name, parameter in backbone.named_parameters():
        numbers[name] = latest = owner.get(parameter, latest)
    return numbers


def _of_kind(settings: BackboneSettings, blueprint: BackboneSpec, frames: int, root: Path | None) -> Backbone:
    from actorlab.models.action.backbones.hub import HubFrames, TimmFrames, VideoMAE, is_timm
    from actorlab.models.action.backbones.inflated import InflatedResNet

    download, source = root is not None, _hub_source(settings, root) if root else None
    match settings.kind:
        case "inflated":
            return InflatedResNet(settings, frames, download)
        case "i3d":
            return I3D(settings, blueprint, frames)
        case "slowfast":
            return SlowFast(settings, blueprint, frames)
        case "videomae":
            return VideoMAE(blueprint, source, frames)
        case "frames":
            return TimmFrames(settings, download) if is_timm(settings) else HubFrames(blueprint, source)
        case "custom":
            custom, arguments = find_class(settings.name, blueprint.code), {"frames": frames, "pretrained": download}
            try:
                return custom(**arguments, **settings.options)
            except TypeError as error:
                raise UserError(
                    f"Cannot make {settings.name} from frames, pretrained and its options: {error}"
                ) from error


def _hub_source(settings: BackboneSettings, root: Path) -> str:
    return str(root / settings.name) if (root / settings.name).is_dir() else settings.name
