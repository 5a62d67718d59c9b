"""Describing a model's classes in words, and filling its zero-shot head from those descriptions.

Each description is embedded once by the backbone's text encoder, and only the embeddings are kept.
"""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from actorlab.core.errors import UserError
from actorlab.data.reading.documents import parse_objects, parse_yaml, read_text
from actorlab.models.action.backbones.build import BackboneSettings, hub_source, resolve_backbone_spec
from actorlab.models.action.backbones.joined import members_of
from actorlab.models.action.backbones.video_language import VideoLanguageBackbone
from actorlab.models.action.card import ModelCard, flipped_class_indices
from actorlab.models.action.heads.zero_shot import Phrases, ZeroShotCard
from actorlab.models.action.network import ActionNetwork, ActionSettings
from actorlab.video.clips import ClipSettings

TEMPLATE = "a photo of a person {}."
# What people do when they do none of the classes. A class must fit a clip better than these to score above one half.
OTHER_ACTIONS = (
    *("standing", "walking", "running", "sitting", "lying down", "bending over", "crouching", "jumping"),
    *("talking", "listening", "looking around", "waiting", "smiling", "gesturing", "reading", "writing"),
    *("using a phone", "using a computer", "eating", "drinking", "cooking", "cleaning", "working", "shopping"),
    *("carrying something", "holding something", "opening a door", "getting dressed", "playing a sport"),
    *("exercising", "dancing", "playing an instrument", "riding a bicycle", "driving"),
)
SAME_MEANING = 0.6  # the correlation of two descriptions' embeddings from which one cannot be the other's rival
LOGIT_SCALE = 100  # multiplies the mean of the backbones' cosine similarities

log = logging.getLogger(__name__)


def read_phrases(path: Path) -> dict[str, Phrases]:
    """Read a YAML file that gives each class a phrase, a list of phrases or, to use its name, nothing."""
    content, kind = parse_yaml(read_text(path), path), "a mapping from each class to its phrases"
    return parse_objects(content, dict[str, Phrases], path, kind)


def build_zero_shot(
    phrases: Mapping[str, Sequence[str]], clip: ClipSettings, action: ActionSettings, root: Path
) -> tuple[ModelCard, ActionNetwork]:
    """Build a model of the classes in `phrases`, with no training. One that has no phrase is described by its name."""
    if not action.zero_shot or action.uses_temporal_context or action.start_from:
        raise UserError("A zero-shot model needs `action.zero_shot: true`, and can have no bank, memory or start_from.")
    if clip.test_flip:
        flipped_class_indices(list(phrases), clip)  # refuses a class that a mirror would change
    zero_shot, class_of = _describe(phrases, untrained=phrases), dict[str, str]()
    for name, phrase in ((name, one) for name, own in zero_shot.phrases.items() for one in own):
        if (other := class_of.setdefault(phrase, name)) != name:
            raise UserError(f"The classes {other!r} and {name!r} are both described as {phrase!r}. Change one.")
    blueprint = resolve_backbone_spec(action.backbone, root)
    card = ModelCard(classes=tuple(phrases), clip=clip, action=action, blueprint=blueprint, zero_shot=zero_shot)
    card.objective  # noqa: B018  (refuses unknown classes in action.exclusive)
    torch.manual_seed(0)
    network = card.build(root)
    fill_zero_shot_head(network, card, root)
    return card, network.eval()


def plan_zero_shot(
    action: ActionSettings, classes: Sequence[str], taught: Collection[str], start: ModelCard | None
) -> ZeroShotCard | None:
    """Describe the zero-shot head of a training that has examples of the `taught` ones among the dataset's `classes`.

    With a frozen backbone, a class that no training has had an example of is scored by its description alone. Such
    classes of the starting model are kept, even if the dataset lacks them.
    """
    described = start.untrained_classes if start else ()
    can_keep = action.zero_shot and action.frozen
    inherited = [name for name in described if can_keep or name in classes or name in taught]
    if dropped := [name for name in described if name not in inherited]:
        log.warning(
            "The dataset lacks %s, so the new model will too. To keep their zero-shot scores, set action.zero_shot to "
            "true and action.backbone.frozen_stages to all.",
            ", ".join(dropped),
        )
    if not action.zero_shot:
        return None
    names = dict.fromkeys([*classes, *inherited], ())
    if unknown := [name for name in action.phrases if name not in names]:
        raise UserError(f"action.phrases names {unknown}, but the classes are {list(names)}.")
    earlier = start.zero_shot.phrases if start and start.zero_shot else {}
    known = set(start.classes if start else ()).difference(described).union(taught)
    phrases = {name: action.phrases.get(name) or earlier.get(name, ()) for name in names}
    return _describe(phrases, untrained=[name for name in names if name not in known and action.frozen])


@torch.no_grad()
def fill_zero_shot_head(network: ActionNetwork, card: ModelCard, root: Path) -> None:
    """Embed the card's descriptions into the network's zero-shot head. Paths are relative to `root`."""
    assert card.zero_shot and network.zero_shot
    classes, others = list(card.zero_shot.phrases.values()), [[phrase] for phrase in card.zero_shot.others]
    texts = _embed(network, card.action.backbone, root, [*classes, *others])
    class_texts, other_texts = texts.split([len(classes), len(others)])
    network.zero_shot.texts.copy_(texts)
    similar = _correlations(other_texts, class_texts, other_texts.mean(0))
    network.zero_shot.is_rival[len(classes) :] = similar.amax(1) < SAME_MEANING


def _describe(phrases: Mapping[str, Sequence[str]], untrained: Collection[str]) -> ZeroShotCard:
    """Give each class its phrases, or else its name, in the form that completes "a person ..."."""
    described = {}
    for name, given in phrases.items():
        if not all(text.strip() for text in (name, *given)):
            raise UserError(f"A class's name and phrases cannot be empty, but {name!r} has {list(given)}.")
        words = (" ".join(text.replace("_", " ").lower().split()).rstrip(".") for text in given or [name])
        described[name] = tuple(dict.fromkeys(re.sub(r"^(a person|someone) ", "", text) for text in words))
    return ZeroShotCard(phrases=described, others=OTHER_ACTIONS, untrained=tuple(untrained))


def _embed(network: ActionNetwork, backbone: BackboneSettings, root: Path, groups: Sequence[Sequence[str]]) -> Tensor:
    """Return, for each group of phrases, the row whose product with the backbone's feature is that group's logit."""
    members, parts = members_of(network.encoder.backbone), []
    readers = sum(isinstance(member, VideoLanguageBackbone) for member in members)
    sentences = [TEMPLATE.format(phrase) for group in groups for phrase in group]
    for member, settings in zip(members, backbone.parts, strict=True):
        parts.append(torch.zeros(len(groups), member.width))
        if isinstance(member, VideoLanguageBackbone):
            embeddings = member.embed_text(hub_source(settings, root), sentences)
            means = [group.mean(0) for group in embeddings.split([len(group) for group in groups])]
            scale = LOGIT_SCALE / readers / member.embedding_width**0.5
            parts[-1][:, -member.embedding_width :] = scale * functional.normalize(torch.stack(means), dim=1)
    return torch.cat(parts, dim=1)


def _correlations(first: Tensor, second: Tensor, centre: Tensor) -> Tensor:
    """Return cosine similarities about `centre`, as all descriptions of people are close to each other."""
    return functional.normalize(first - centre, dim=1) @ functional.normalize(second - centre, dim=1).T
