"""Low-rank adaptation (LoRA) of a backbone, through peft. Adapters exist only in training, and are saved merged."""

import torch
from torch import nn

from actorlab.core.errors import UserError
from actorlab.models.action.backbones.base import Backbone
from actorlab.models.action.backbones.joined import members_of
from actorlab.models.weights import StateDict

ADAPTER = "default"


def add_adapters(backbone: Backbone, rank: int) -> None:
    """Freeze a backbone, and add an adapter to each linear layer of the stages that would have trained.

    The adapters are random, but change no output until they are trained.
    """
    import peft  # here, because it takes seconds

    stages = [stage for member in members_of(backbone) for stage in member.stages]
    # A subclass may be a layer that is never called, such as the one whose weights nn.MultiheadAttention reads.
    layers = {one for stage in stages for one in stage.modules() if type(one) is nn.Linear and one.weight.requires_grad}
    if not layers:
        raise UserError("action.backbone.lora_rank needs a transformer, but no stage that trains has a linear layer.")
    targets = [name for name, layer in backbone.named_modules() if layer in layers]
    peft.inject_adapter_in_model(peft.LoraConfig(r=rank, lora_alpha=rank, target_modules=targets), backbone, ADAPTER)


@torch.no_grad()
def merged_weights(network: nn.Module) -> StateDict:
    """Return the state dict of the same network without adapters that gives the same outputs."""
    from peft.tuners.lora import Linear

    weights = network.state_dict()
    for name, layer in network.named_modules():
        if isinstance(layer, Linear):
            weights = {key: tensor for key, tensor in weights.items() if not key.startswith(f"{name}.")}
            weights |= layer.base_layer.state_dict(prefix=f"{name}.")
            weights[f"{name}.weight"] = weights[f"{name}.weight"] + layer.get_delta_weight(ADAPTER)
    return weights
