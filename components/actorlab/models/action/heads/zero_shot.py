"""The head that scores actions by the similarity of a clip's embedding to those of their descriptions."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from actorlab.core.section import Section


class ZeroShotCard(Section):
    """The descriptions that a model's zero-shot head was made from. The model card stores it."""

    phrases: dict[str, tuple[str, ...]]  # by class
    others: tuple[str, ...]  # of what people do when they do none of the classes
    untrained: tuple[str, ...]  # the classes whose scores come from this head alone


class ZeroShotHead(nn.Module):
    """Gives each described class its log-odds against all other descriptions, and any other output 0.

    `texts` has a row for each class of `card.phrases` and then for each of `card.others`. `outputs` names the network's
    outputs, with None for the background.
    """

    texts: Tensor
    own: Tensor
    untrained: Tensor

    def __init__(self, card: ZeroShotCard, outputs: Sequence[str | None], width: int) -> None:
        super().__init__()
        rows = [*card.phrases, *[""] * len(card.others)]
        self.register_buffer("texts", torch.zeros(len(rows), width))
        self.register_buffer("own", torch.tensor([[row == name for row in rows] for name in outputs]), persistent=False)
        self.register_buffer("untrained", torch.tensor([name in card.untrained for name in outputs]), persistent=False)

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        """Add the log-odds of (people, times, width or more) features to the classifier's (people, outputs) logits."""
        similarities = features[..., : self.texts.shape[1]].float().mean(1) @ self.texts.T
        rivals = similarities[:, None].masked_fill(self.own, -torch.inf).logsumexp(2)
        odds = (similarities @ self.own.T.float() - rivals) * self.own.any(1)
        return torch.where(self.untrained, odds, logits + odds)
