"""Converting a published checkpoint into our state dict and model card."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from pydantic import ValidationError

from actorlab.core.errors import UserError
from actorlab.data.reading.documents import load_pickle
from actorlab.models.action.backbones.base import BackboneSpec
from actorlab.models.action.backbones.build import BackboneSettings
from actorlab.models.action.card import MODEL_CARD_FILE, ModelCard
from actorlab.models.action.converters.key_names import IDENTIFYING_KEYS, NOT_WEIGHTS, Family, convert_key
from actorlab.models.action.converters.run_configs import (
    Architecture,
    RunConfig,
    matching_published,
    read_saved_config,
    resolve_run_config,
)
from actorlab.models.action.heads.context import BankSettings
from actorlab.models.action.heads.interaction import InteractionSettings
from actorlab.models.action.model import FIRST_STAGE_DIR, copy_model, model_hash
from actorlab.models.action.network import ActionSettings
from actorlab.models.weights import StateDict, is_torch_file, mismatched_keys, read_torch_checkpoint, save_model
from actorlab.video.clips import ClipSettings

BODY = "encoder.backbone.body."
STEM_WEIGHT = re.compile(rf"{BODY}0\.(slow\.|fast\.)?0\.weight")
ALPHACTION_MEAN, ALPHACTION_STD = (122.7717, 115.9465, 102.9801), 57.375
NORM_EPSILON = 1e-5
POSES = 14  # AlphAction gives AVA's first classes a softmax


def import_weights(
    path: Path, classes: Sequence[str], folder: Path, bank_model: Path | None, **given: Unpack[RunConfig]
) -> ModelCard:
    """Convert a published detection checkpoint into a model folder, and return its card.

    Every tensor of the file is used, and every tensor of the model comes from the file. `bank_model` is the folder of
    the model that fills its feature bank.
    """
    tensors, card = convert_checkpoint(path, **given)
    outputs = len(tensors.get("classifier.bias", ()))
    if outputs != len(classes):
        raise UserError(
            f"{path} has {outputs} outputs, but the label map has {len(classes)} classes. AVA's checkpoints need all "
            "80. Kinetics weights detect nothing as they are: name them in action.start_from, and train."
        )
    if card.action.has_bank != (bank_model is not None):
        raise UserError(
            f"{path} reads a feature bank. Import the baseline that fills it, and name that folder with --bank-model."
            if card.action.has_bank
            else f"{path} reads no feature bank, so it takes no --bank-model."
        )
    changes = {"exclusive": tuple(classes[:POSES]) if card.blueprint.own_slow_frames else ()}
    card = card.model_copy(update={"classes": tuple(classes), "action": card.action.model_copy(update=changes)})
    if bank_model:
        first_stage = ModelCard.load(bank_model)
        if first_stage.action.has_bank or first_stage.build().actor_width != card.bank_width:
            raise UserError(
                f"{bank_model} cannot fill this bank. It must give {card.bank_width} features and have no bank."
            )
        card = card.model_copy(update={"bank_model": model_hash(bank_model)})
    network = card.build()
    if mismatched := mismatched_keys(tensors, network.state_dict()):
        raise UserError(
            f"{len(mismatched)} tensors of {path} are missing, unexpected or of the wrong shape, "
            f"such as {min(mismatched)}."
        )
    network.load_state_dict(tensors)
    save_model(network, card, MODEL_CARD_FILE, folder)
    if bank_model:
        copy_model(bank_model, folder / FIRST_STAGE_DIR)
    return card


def convert_checkpoint(path: Path, to_train: bool = False, **given: Unpack[RunConfig]) -> tuple[StateDict, ModelCard]:
    """Return a published checkpoint's tensors under our keys, and a card that describes it as a detection model.

    The card has no classes, because no checkpoint names them. `given` has the settings that the user stated. A training
    brings its own clip and RoIAlign settings, so with `to_train` those need not be known.
    """
    theirs, entries = read_torch_checkpoint(path) if is_torch_file(path) else (_read_caffe2(path), {})
    family, tensors = _convert_keys(theirs, path)
    try:
        architecture = _architecture(tensors, path)
        if "alpha" in given and not architecture.lateral_span:
            raise UserError(f"{path} holds an I3D, which has no alpha.")
        needed = [*([] if to_train else ["frames", "stride", "aligned"]), *["alpha"] * bool(architecture.lateral_span)]
        published = matching_published(path, family, architecture, len(tensors.get("classifier.bias", ())))
        config = resolve_run_config(
            path, needed, read_saved_config(path, entries.get("cfg"), family, architecture), given, published
        )
        if config.get("bgr"):
            tensors |= {name: one.flip(1) for name, one in tensors.items() if STEM_WEIGHT.fullmatch(name)}
        return tensors, _model_card(tensors, family, architecture, config)
    except KeyError as error:
        raise UserError(f"{path} lacks the tensor that actorlab calls {error}.") from error
    except ValidationError as error:
        raise UserError(f"{path} describes a model that actorlab cannot build: {error}") from error


def _convert_keys(theirs: StateDict, path: Path) -> tuple[Family, StateDict]:
    theirs = {name: tensor for name, tensor in theirs.items() if not NOT_WEIGHTS.fullmatch(name)}
    family = next(
        (one for one, key in IDENTIFYING_KEYS.items() if any(re.fullmatch(key, name) for name in theirs)), None
    )
    if family is None:
        raise UserError(f"{path} is not an I3D or SlowFast from Caffe2, PyTorchVideo, PySlowFast or AlphAction.")
    two_paths = any(".fast." in convert_key(name, family, True) for name in theirs)
    ours = {convert_key(name, family, two_paths): tensor.float() for name, tensor in theirs.items()}
    ours = {
        name: one if name.startswith(BODY) or one.ndim < 2 else one.reshape(len(one), -1) for name, one in ours.items()
    }
    if len(ours) < len(theirs):
        raise UserError(f"{path} has two tensors that convert to the same key.")
    for name in [name for name in ours if name.endswith(".norm.weight")]:  # Caffe2's AVA files merge the statistics in
        if family == "caffe2" and name.replace("weight", "mean") not in ours:
            ours[name.replace("weight", "mean")] = torch.zeros_like(ours[name])
            ours[name.replace("weight", "variance")] = torch.full_like(ours[name], 1 - NORM_EPSILON)
    return family, ours


def _read_caffe2(path: Path) -> StateDict:
    content = load_pickle(path)
    blobs = content.get("blobs", content) if isinstance(content, dict) else {}
    return {
        str(name): torch.tensor(array)
        for name, array in blobs.items()
        if isinstance(array, np.ndarray) and array.dtype.kind == "f"
    }


def _architecture(tensors: StateDict, path: Path) -> Architecture:
    two_paths = any(".fast." in name for name in tensors)
    if not two_paths and tensors[f"{BODY}0.0.weight"].shape[2] == 1:
        raise UserError(f"{path} holds a Slow or C2D network. Only I3D and SlowFast can be read.")
    depth = 101 if f"{BODY}3.{'slow.' * two_paths}22.a.weight" in tensors else 50
    return Architecture(
        depth=depth,
        lateral_span=tensors[f"{BODY}0.lateral.weight"].shape[2] if two_paths else None,
        non_local=any(".non_local." in name for name in tensors),
        fewer_temporal_kernels=two_paths and depth == 101 and _temporal_blocks(tensors, "slow") < 23,
    )


def _temporal_blocks(tensors: StateDict, path: str) -> int:
    """Count the res4 blocks of the slow or fast path that have a temporal kernel."""
    first_layers = rf"{BODY}3\.{path}\.\d+\.a\.weight"
    return sum(one.shape[2] > 1 for name, one in tensors.items() if re.fullmatch(first_layers, name))


def _backbone_spec(tensors: StateDict, family: Family, architecture: Architecture, config: RunConfig) -> BackboneSpec:
    fields: dict[str, Any] = {key: value for key, value in config.items() if key in BackboneSpec.model_fields}
    if architecture.lateral_span:
        fields |= {
            "lateral_span": architecture.lateral_span,
            "lateral_norm": f"{BODY}0.lateral.norm.weight" in tensors,
            "temporal_res4_blocks": _temporal_blocks(tensors, "slow"),
            "fast_temporal_res4_blocks": _temporal_blocks(tensors, "fast"),
        }
    if family == "alphaction":
        pixels = {"pixel_mean": tuple(one / 255 for one in ALPHACTION_MEAN), "pixel_std": (ALPHACTION_STD / 255,) * 3}
        fields |= {"stem_pool_padding": 0, "own_slow_frames": True, **pixels}
    return BackboneSpec(**fields)


def _model_card(tensors: StateDict, family: Family, architecture: Architecture, config: RunConfig) -> ModelCard:
    backbone = BackboneSettings(
        kind="slowfast" if architecture.lateral_span else "i3d",
        depth=101 if architecture.depth == 101 else 50,
        non_local=architecture.non_local,
        dilate=config.get("dilate", True),
    )
    clip: dict[str, Any] = {key: value for key, value in config.items() if key in ClipSettings.model_fields}
    if family == "alphaction":
        clip |= {"fps": 25, "test_growth": (1.1, 1.05)}
    action = ActionSettings(
        backbone=backbone,
        actor="roi",
        roi_aligned=config.get("aligned", False),
        scene="none",
        bank=_bank_settings(tensors),
        interaction=_interaction_settings(tensors),
        hidden=tuple(len(tensors[name]) for name in sorted(tensors) if re.fullmatch(r"hidden\.\d\.weight", name)),
    )
    bank_width = tensors["bank.rows.weight"].shape[1] if action.has_bank else 0
    return ModelCard(
        classes=(),
        clip=ClipSettings(**{"size": 256, "expand": 1} | clip),
        action=action,
        blueprint=_backbone_spec(tensors, family, architecture, config),
        bank_width=bank_width,
    )


def _bank_settings(tensors: StateDict) -> BankSettings:
    layers = sum(bool(re.fullmatch(r"bank\.blocks\.\d+\.key\.weight", name)) for name in tensors)
    return (
        BankSettings(block="attention", layers=layers, width=len(tensors["bank.rows.weight"]))
        if layers
        else BankSettings()
    )


def _interaction_settings(tensors: StateDict) -> InteractionSettings:
    """Infer AIA's blocks. Published chains repeat person, object, memory, and only their last block has a shortcut."""
    names = {name.split(".")[2] for name in tensors if name.startswith("interaction.blocks.")}
    if not names:
        return InteractionSettings()
    return InteractionSettings(
        blocks="".join(name[0] for name in sorted(names, key=lambda name: (int(name[1:]), "POM".index(name[0])))),
        dense="interaction.mixes.2" in tensors,
        parallel=sum(f"interaction.blocks.{name}.shortcut.weight" in tensors for name in names) > 1,
        reach=len(tensors.get("interaction.blocks.M1.key_times", ())) // 2,
        width=len(tensors["interaction.query.weight"]),
    )
