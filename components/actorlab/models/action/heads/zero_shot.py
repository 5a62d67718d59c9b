"""The head that scores actions by the similarity of a clip's embedding to those of their descriptions."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import BeforeValidator
from torch import Tensor, nn

from actorlab.core.section import Section, as_sequence

INITIAL_GAIN = 0.5  # at 1, a class with a misleading name is much harder to learn

# As a user writes them: a list, one phrase, or nothing for the class's own name.
Phrases = Annotated[tuple[str, ...], BeforeValidator(lambda given: () if given is None else as_sequence(given))]


class ZeroShotCard(Section):
    """The descriptions that a model's zero-shot head was made from. The model card stores it."""

    phrases: dict[str, tuple[str, ...]]  # by class
    others: tuple[str, ...]  # of what people do when they do none of the classes
    untrained: tuple[str, ...]  # the classes whose scores come from this head alone


class ZeroShotHead(nn.Module):
    """Computes each class's log-odds against the other descriptions, and adds them to the classifier's logits.

    A trained class gets them times a learned gain, and an untrained one gets nothing else. `outputs` names the
    network's outputs, with None for the background.
    """

    texts: Tensor  # (descriptions, width): each class of the card, and then its `others`
    is_rival: Tensor  # (descriptions,): false for one of the others that means the same as a class
    is_own: Tensor  # (outputs, descriptions)
    is_untrained: Tensor  # (outputs,)

    def __init__(self, card: ZeroShotCard, outputs: Sequence[str | None], width: int) -> None:
        super().__init__()
        rows = [*card.phrases, *[""] * len(card.others)]
        self.gain = nn.Parameter(torch.full((1,), INITIAL_GAIN))
        self.register_buffer("texts", torch.zeros(len(rows), width))
        self.register_buffer("is_rival", torch.ones(len(rows), dtype=torch.bool))
        self.register_buffer("is_own", torch.tensor([[row == name for row in rows] for name in outputs]), False)
        self.register_buffer("is_untrained", torch.tensor([name in card.untrained for name in outputs]), False)

    def forward(self, features: Tensor, logits: Tensor) -> Tensor:
        """Combine the encoder's features of (people, times, width or more) with logits of (people, outputs)."""
        similarities = features[..., : self.texts.shape[1]].float().mean(1) @ self.texts.T
        rivals = similarities[:, None].masked_fill(self.is_own | ~self.is_rival, -torch.inf).logsumexp(2)
        own = self.is_own.float()
        odds = (similarities @ own.T - rivals) * own.sum(1)
        return torch.where(self.is_untrained, odds, logits + self.gain * odds)
