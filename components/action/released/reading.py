"""A released file as one of our models: its tensors under our names, and a card with its preprocessing."""

import re
from pathlib import Path

import numpy as np
import torch

from actorlab.components.action.backbones.contract import BackboneSettings, Blueprint
from actorlab.components.action.card import ModelCard
from actorlab.components.action.context import BankSettings
from actorlab.components.action.interaction import InteractionSettings
from actorlab.components.action.released.names import NOT_WEIGHTS, SIGNS, Family, renamed
from actorlab.components.action.settings import ActionSettings
from actorlab.components.data.reading.pickles import load_pickle
from actorlab.components.errors import UserError
from actorlab.components.video.clips import ClipSettings
from actorlab.components.weights import Tensors, is_torch_file, read_torch_file

BODY = "encoder.backbone.body."
ALPHACTION_MEAN, ALPHACTION_STD = (122.7717, 115.9465, 102.9801), 57.375
NORM_EPSILON = 1e-5


def read_released(path: Path) -> tuple[Tensors, ModelCard]:
    """The card describes the file as a detection model, but for its classes, which no file names."""
    theirs = read_torch_file(path) if is_torch_file(path) else _read_caffe2(path)
    theirs = {name: tensor for name, tensor in theirs.items() if not NOT_WEIGHTS.fullmatch(name)}
    family = next((one for one, sign in SIGNS.items() if any(re.fullmatch(sign, name) for name in theirs)), None)
    if family is None:
        raise UserError(f"{path} is not an I3D or SlowFast from Caffe2, PyTorchVideo, PySlowFast or AlphAction.")
    two_paths = any(".fast." in renamed(name, family, True) for name in theirs)
    ours = {renamed(name, family, two_paths): tensor.float() for name, tensor in theirs.items()}
    ours = {
        name: one if name.startswith(BODY) or one.ndim < 2 else one.reshape(len(one), -1) for name, one in ours.items()
    }
    if len(ours) < len(theirs):
        raise UserError(f"{path} has two tensors for one place.")
    for name in [name for name in ours if name.endswith(".norm.weight")]:  # Caffe2's AVA files merge the statistics in
        if family == "caffe2" and name.replace("weight", "mean") not in ours:
            ours[name.replace("weight", "mean")] = torch.zeros_like(ours[name])
            ours[name.replace("weight", "variance")] = torch.full_like(ours[name], 1 - NORM_EPSILON)
    try:
        return ours, _describe(ours, family, two_paths)
    except KeyError as error:
        raise UserError(f"{path} lacks a tensor, which we call {error}.") from error


def _read_caffe2(path: Path) -> Tensors:
    content = load_pickle(path)
    blobs = content.get("blobs", content) if isinstance(content, dict) else {}
    return {
        str(name): torch.tensor(array)
        for name, array in blobs.items()
        if isinstance(array, np.ndarray) and array.dtype.kind == "f"
    }


def _describe(tensors: Tensors, family: Family, two_paths: bool) -> ModelCard:
    res4 = f"{BODY}3.slow." if two_paths else f"{BODY}3."
    backbone = BackboneSettings(
        kind="slowfast" if two_paths else "i3d",
        depth=101 if f"{res4}22.a.weight" in tensors else 50,
        non_local=any(".non_local." in name for name in tensors),
        dilate=True,
    )
    blueprint, clip = Blueprint(), ClipSettings(frames=32, stride=2, size=(256,), expand=1)
    if two_paths:
        blueprint = Blueprint(
            lateral_span=tensors[f"{BODY}0.lateral.weight"].shape[2],
            lateral_norm=f"{BODY}0.lateral.norm.weight" in tensors,
            temporal_res4_blocks=sum(
                one.shape[2] > 1 for name, one in tensors.items() if re.fullmatch(rf"{res4}\d+\.a\.weight", name)
            ),
        )
    if family == "alphaction":
        pixels = {"pixel_mean": tuple(one / 255 for one in ALPHACTION_MEAN), "pixel_std": (ALPHACTION_STD / 255,) * 3}
        blueprint = blueprint.model_copy(update={"stem_pool_padding": 0, "own_slow_frames": True, **pixels})
        clip = clip.model_copy(update={"fps": 25, "test_growth": (1.1, 1.05)})
    action = ActionSettings(
        backbone=backbone,
        actor="roi",
        roi_aligned=False,
        scene="none",
        bank=_bank(tensors),
        interaction=_interaction(tensors),
        hidden=tuple(len(tensors[name]) for name in sorted(tensors) if re.fullmatch(r"hidden\.\d\.weight", name)),
    )
    bank_width = tensors["bank.rows.weight"].shape[1] if action.has_bank else 0
    return ModelCard(classes=(), clip=clip, action=action, blueprint=blueprint, bank_width=bank_width)


def _bank(tensors: Tensors) -> BankSettings:
    layers = sum(bool(re.fullmatch(r"bank\.blocks\.\d+\.key\.weight", name)) for name in tensors)
    return (
        BankSettings(block="attention", layers=layers, width=len(tensors["bank.rows.weight"]))
        if layers
        else BankSettings()
    )


def _interaction(tensors: Tensors) -> InteractionSettings:
    """The released chains go person, object, memory, and round again."""
    names = {name.split(".")[2] for name in tensors if name.startswith("interaction.blocks.")}
    if not names:
        return InteractionSettings()
    return InteractionSettings(
        blocks="".join(name[0] for name in sorted(names, key=lambda name: (int(name[1:]), "POM".index(name[0])))),
        dense="interaction.mixes.2" in tensors,
        reach=len(tensors.get("interaction.blocks.M1.key_times", ())) // 2,
        width=len(tensors["interaction.query.weight"]),
    )
