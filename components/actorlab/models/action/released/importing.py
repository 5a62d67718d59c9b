"""A released detection checkpoint as a model folder of ours."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

from actorlab.core.errors import UserError
from actorlab.models.action.card import CARD, ModelCard
from actorlab.models.action.released.configurations import RunConfig
from actorlab.models.action.released.reading import read_released
from actorlab.models.action.saved import FIRST_STAGE, copy_model, model_hash
from actorlab.models.weights import differing, save_model

POSES = 14  # AlphAction gives AVA's first classes a softmax


def import_weights(
    path: Path, classes: Sequence[str], folder: Path, bank_model: Path | None, **given: Unpack[RunConfig]
) -> ModelCard:
    """Every tensor of the file is used, and every tensor of the model comes from the file."""
    tensors, card = read_released(path, **given)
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
        filler = ModelCard.load(bank_model)
        if filler.action.has_bank or filler.build().actor_width != card.bank_width:
            raise UserError(
                f"{bank_model} cannot fill this bank: it must give {card.bank_width} features, with no bank."
            )
        card = card.model_copy(update={"bank_model": model_hash(bank_model)})
    network = card.build()
    if misfits := differing(tensors, network.state_dict()):
        raise UserError(f"{len(misfits)} tensors of {path} are missing, spare or misshapen, such as {min(misfits)}.")
    network.load_state_dict(tensors)
    save_model(network, card, CARD, folder)
    if bank_model:
        copy_model(bank_model, folder / FIRST_STAGE)
    return card
