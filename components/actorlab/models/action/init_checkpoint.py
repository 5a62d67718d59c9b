"""Initialising a training from a published checkpoint, or from another actorlab model."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor
from torch.nn import functional

from actorlab.core.errors import UserError
from actorlab.models.action.backbones.build import ARCHITECTURE_SETTINGS
from actorlab.models.action.card import ModelCard
from actorlab.models.action.converters.convert import convert_checkpoint
from actorlab.models.action.network import ActionNetwork, ActionSettings
from actorlab.models.weights import StateDict, mismatched_keys, read_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InitCheckpoint:
    """The weights that `action.start_from` names: a model folder or a published checkpoint."""

    path: Path
    card: ModelCard  # that of a published checkpoint has no classes

    @classmethod
    def open(cls, path: Path, wanted: ActionSettings) -> InitCheckpoint:
        """Read a checkpoint's card, and check that its backbone is the one that `wanted` configures."""
        card = _read(path, wanted.backbone.alpha)[1]
        theirs, ours = (action.backbone.model_dump(include=ARCHITECTURE_SETTINGS) for action in (card.action, wanted))
        if wanted.backbone.alpha and theirs["kind"] == "slowfast":
            theirs["alpha"], ours["alpha"] = card.blueprint.alpha, wanted.backbone.alpha
        if needed := [f"{key}={value}" for key, value in theirs.items() if value != ours[key]]:
            raise UserError(f"The weights in {wanted.start_from} need action.backbone to have {', '.join(needed)}.")
        return cls(path, card)

    def load_into(self, network: ActionNetwork, card: ModelCard) -> None:
        """Load the weights into a network that `card` describes.

        The whole backbone must fit. Each other part is loaded if it fits, and the log names those that do not.
        """
        alpha = card.blueprint.alpha if card.action.backbone.kind == "slowfast" else None
        theirs, ours = _read(self.path, alpha)[0], network.state_dict()
        theirs = _resize_time_embeddings(theirs, ours)
        if self.card.zero_shot:  # its descriptions are embedded anew, for our classes
            theirs |= {name: ours[name] for name in ("zero_shot.texts", "zero_shot.is_rival") if name in ours}
        rows = _remap_classifier(theirs, ours, self.card.outputs, card.outputs)
        different = mismatched_keys(ours, theirs)
        mismatched = {_part_of(name) for name in different if name in ours}
        if (
            card.action.interaction.blocks != self.card.action.interaction.blocks
        ):  # the mixes go by position in the chain
            mismatched |= {_part_of(name) for name in ours} & {"interaction.mixes"}
        unused = {_part_of(name) for name in theirs if name not in ours or _part_of(name) in mismatched}
        if "encoder" in mismatched | unused:
            example = min(name for name in different if name.startswith("encoder."))
            raise UserError(f"The backbone in {self.path} does not fit action.backbone, for example at {example}.")
        network.load_state_dict(ours | {name: theirs[name] for name in ours if _part_of(name) not in mismatched})
        report = f"Starting from {self.path}. Its classifier covers {rows} of the {len(card.outputs)} outputs."
        if fresh := sorted(mismatched - {"classifier"}):
            report += f" These parts are newly initialised: {', '.join(fresh)}."
        if dropped := sorted(unused - {"classifier"}):
            report += f" These parts of the checkpoint are not used: {', '.join(dropped)}."
        log.info(report)


def _read(path: Path, alpha: int | None) -> tuple[StateDict, ModelCard]:
    if path.is_dir():
        card = ModelCard.load(path)
        return read_weights(path), card
    return convert_checkpoint(path, to_train=True, alpha=alpha) if alpha else convert_checkpoint(path, to_train=True)


def _part_of(name: str) -> str:
    """Return the part of the network that a key belongs to. A part is loaded whole or not at all."""
    return re.findall(r"^(?:interaction\.(?:blocks\.|keys\.)?)?\w+", name)[0]


def _resize_time_embeddings(theirs: StateDict, ours: StateDict) -> StateDict:
    """Crop or pad the memory blocks' time embeddings to our reach, keeping them centred on the keyframe."""

    def centred(table: Tensor, onto: Tensor) -> Tensor:
        spare = (len(table) - len(onto)) // 2
        return table[spare : len(table) - spare] if spare >= 0 else functional.pad(table, (0, 0, -spare, -spare))

    return {
        name: centred(one, ours[name]) if name.endswith("_times") and name in ours else one
        for name, one in theirs.items()
    }


def _remap_classifier(
    theirs: StateDict, ours: StateDict, their_classes: list[str | None], classes: list[str | None]
) -> int:
    """Rebuild their classifier in place for our classes, by name. Return the number of rows that it supplies."""
    shared = [name for name in classes if name in their_classes]
    if not shared or theirs["classifier.weight"].shape[1] != ours["classifier.weight"].shape[1]:
        shared = []
    for key in ("classifier.weight", "classifier.bias"):
        rows = ours[key].clone()
        for name in shared:
            rows[classes.index(name)] = theirs[key][their_classes.index(name)]
        theirs[key] = rows
    return len(shared)
