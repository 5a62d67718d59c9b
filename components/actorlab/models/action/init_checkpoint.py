"""Starting a training from released weights, or from another of our models."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor
from torch.nn import functional

from actorlab.core.errors import UserError
from actorlab.models.action.card import ModelCard
from actorlab.models.action.converters.convert import convert_checkpoint
from actorlab.models.action.network import ActionNetwork, ActionSettings
from actorlab.models.weights import StateDict, mismatched_keys, read_weights

SHAPE = {"kind", "name", "temporal_kernels", "depth", "non_local", "options"}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InitCheckpoint:
    path: Path
    card: ModelCard  # for a released file, it has no classes

    @classmethod
    def open(cls, path: Path, wanted: ActionSettings) -> InitCheckpoint:
        card = _read(path, wanted.backbone.alpha)[1]
        theirs, ours = (action.backbone.model_dump(include=SHAPE) for action in (card.action, wanted))
        if wanted.backbone.alpha and theirs["kind"] == "slowfast":
            theirs["alpha"], ours["alpha"] = card.blueprint.alpha, wanted.backbone.alpha
        if needed := [f"{key}={value}" for key, value in theirs.items() if value != ours[key]]:
            raise UserError(f"The weights in {wanted.start_from} need action.backbone to have {', '.join(needed)}.")
        return cls(path, card)

    def load_into(self, network: ActionNetwork, card: ModelCard) -> None:
        """The backbone must fit whole. Each other part is taken if it fits, and the log names those that do not."""
        alpha = card.blueprint.alpha if card.action.backbone.kind == "slowfast" else None
        theirs, ours = _read(self.path, alpha)[0], network.state_dict()
        theirs = _with_reach(theirs, ours)
        rows = _classifier_rows(theirs, ours, _outputs(self.card), _outputs(card))
        different = mismatched_keys(ours, theirs)
        misfits = {_part(name) for name in different if name in ours}
        if card.action.interaction.blocks != self.card.action.interaction.blocks:  # the mixes go by place in the chain
            misfits |= {_part(name) for name in ours} & {"interaction.mixes"}
        unused = {_part(name) for name in theirs if name not in ours or _part(name) in misfits}
        if "encoder" in misfits | unused:
            example = min(name for name in different if name.startswith("encoder."))
            raise UserError(f"The backbone in {self.path} does not fit action.backbone, for example at {example}.")
        network.load_state_dict(ours | {name: theirs[name] for name in ours if _part(name) not in misfits})
        log.info(
            "Starting from %s, with its classifier's rows for %d of %d outputs. New: %s. Left behind: %s.",
            *(self.path, rows, len(_outputs(card))),
            *(", ".join(sorted(parts - {"classifier"})) or "nothing" for parts in (misfits, unused)),
        )


def _read(path: Path, alpha: int | None) -> tuple[StateDict, ModelCard]:
    if path.is_dir():
        card = ModelCard.load(path)
        return read_weights(path), card
    return convert_checkpoint(path, to_train=True, alpha=alpha) if alpha else convert_checkpoint(path, to_train=True)


def _outputs(card: ModelCard) -> list[str | None]:
    return [*card.classes, *[None] * card.background]


def _part(name: str) -> str:
    """The unit that is taken or left whole."""
    return re.findall(r"^(?:interaction\.(?:blocks\.|keys\.)?)?\w+", name)[0]


def _with_reach(theirs: StateDict, ours: StateDict) -> StateDict:
    """A memory of another reach shares the seconds around the keyframe."""

    def centred(table: Tensor, onto: Tensor) -> Tensor:
        spare = (len(table) - len(onto)) // 2
        return table[spare : len(table) - spare] if spare >= 0 else functional.pad(table, (0, 0, -spare, -spare))

    return {
        name: centred(one, ours[name]) if name.endswith("_times") and name in ours else one
        for name, one in theirs.items()
    }


def _classifier_rows(
    theirs: StateDict, ours: StateDict, their_classes: list[str | None], classes: list[str | None]
) -> int:
    """Rebuild their classifier for our classes, by name. Returns how many rows it gives."""
    shared = [name for name in classes if name in their_classes]
    if not shared or theirs["classifier.weight"].shape[1] != ours["classifier.weight"].shape[1]:
        shared = []
    for key in ("classifier.weight", "classifier.bias"):
        rows = ours[key].clone()
        for name in shared:
            rows[classes.index(name)] = theirs[key][their_classes.index(name)]
        theirs[key] = rows
    return len(shared)
