"""The settings tree, and how it is loaded and checked from `params.yaml` and `key=value` arguments."""

import json
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationError, model_validator
from ruamel.yaml import YAML, YAMLError

from actorlab.core.errors import SECRET_PATTERN, UserError
from actorlab.core.section import Section
from actorlab.data.dataset import PreparedDataset
from actorlab.data.splits import DataSettings, Split
from actorlab.evaluation.gate import PromoteSettings
from actorlab.evaluation.predictions import EvaluateSettings
from actorlab.models.action.backbones.build import JoinedMemberSettings, resolve_backbone_spec
from actorlab.models.action.card import ModelCard
from actorlab.models.action.network import ActionSettings
from actorlab.models.action.rescoring import RescoreSettings
from actorlab.models.action.task import TrainInputs, can_compile
from actorlab.models.action.train_set import ActionTrainSettings, training_clips
from actorlab.models.action.zero_shot import plan_zero_shot
from actorlab.models.detection.proposals import ProposeSettings, SourceSettings
from actorlab.models.detection.settings import DetectorSettings, MemberSettings
from actorlab.tuning.settings import SearchRange, SweepSettings
from actorlab.video.clips import ClipSettings
from actorlab.video.store import StoreSettings

RECIPES = Path(__file__).with_name("recipes")
MAY_BE_BLANK = "action.interaction.blocks", "action.backbone.options."
# These match the end of a key, because a detector's settings occur once for each member.
ABOVE_ZERO = "action.hidden", "clip.test_growth", "train.drop_at"
NO_REPEATS = "action.exclusive", "evaluate.classes", "network.anchor_ratios"
MIN_SHORT_SIDE = 16  # as for `test_short_side`


class Settings(Section):
    """All of a workspace's settings. Each section is defined beside the code that it configures."""

    seed: int = Field(
        0, ge=0, description="The seed of the action model's initial weights, sampling, augmentation and draw of clips."
    )
    data: DataSettings = DataSettings()
    store: StoreSettings = StoreSettings()
    detector: DetectorSettings = DetectorSettings()
    propose: ProposeSettings = ProposeSettings()
    clip: ClipSettings = ClipSettings()
    action: ActionSettings = ActionSettings()
    train: ActionTrainSettings = ActionTrainSettings()
    rescore: RescoreSettings = RescoreSettings()
    evaluate: EvaluateSettings = EvaluateSettings()
    sweep: SweepSettings = SweepSettings()
    promote: PromoteSettings = PromoteSettings()
    name: str = Field("action", pattern=r"^[\w.-]+$", description="The name of the registered model.")
    split: Split = Field("val", description="The split that `propose` and `evaluate` work on.")
    model: str | None = Field(
        None, description="A model folder to evaluate or register. `null` uses the model trained with these settings."
    )

    @model_validator(mode="after")
    def _check_member_sources(self) -> Self:
        for name, own in self.propose.members.items():
            if name in self.detector.members and (own.model or own.file):
                raise ValueError(f"propose.members.{name} is trained in detector.members, so it takes no model or file")
            if name not in self.detector.members and not (own.model or own.file):
                raise ValueError(f"propose.members.{name} is not in detector.members, so it needs a model or a file")
        return self

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if self.action.interaction.blocks and self.train.batch_of != "clips":
            raise ValueError("interaction needs everyone in a clip at once, so train.batch_of must be clips")
        if self.action.interaction.has_memory and self.train.every > 1:
            raise ValueError("the memory holds the keyframes that are trained on, so train.every must be 1")
        if self.action.uses_temporal_context and self.propose.every > 1:
            raise ValueError("a bank or memory needs the people of every second, so propose.every must be 1")
        if self.train.detected is not None and self.propose.boxes == "truth":
            raise ValueError("train.detected needs a detector's boxes, but propose.boxes is truth")
        if self.train.zero == 3 and self.action.actor == "roi" and self.train.micro_batch not in (None, 1):
            raise ValueError(
                "ZeRO 3's workers must run the backbone equally often, and with actor: roi it runs once for each "
                "shape of frame, so train.micro_batch must be 1 or null"
            )
        if self.train.compile and not can_compile(self.action, self.clip, self.train):
            raise ValueError(
                "train.compile needs an inflated, i3d or slowfast backbone that trains, actor: crop, "
                "one clip.size, and train.zero below 3"
            )
        if self.train.final and self.rescore.needs_fitting:
            raise ValueError(
                "train.final leaves no validation videos to fit on, so give each rescoring rule its strength"
            )
        return self

    def for_fingerprint(self) -> Self:
        """Return a copy in which the training settings that do not affect the weights are at their defaults."""
        return self.model_copy(update={"train": self.train.for_fingerprint()})

    @property
    def trains_on_proposals(self) -> bool:
        """Whether training the action model needs proposals on the training videos."""
        return self.action.has_bank or self.train.detected is not None

    def extra_datasets(self, sections: Collection[str] = ("detector", "train")) -> list[str]:
        """Return the names of the datasets in these sections' `extra_data`."""
        users = [*self.detector.members.values()] if "detector" in sections else []
        names = {name for user in users for name in user.extra_data}
        return sorted(names.union(self.train.extra_data if "train" in sections else ()))

    def model_card(self, prepared: PreparedDataset, inputs: TrainInputs, bank_model: str | None = None) -> ModelCard:
        """Build the card of the model that these settings train on this data."""
        start, multi_label = inputs.init_checkpoint, prepared.dataset.manifest.multi_label
        earlier, who = start.card.training_videos if start else (), f"The model {self.action.start_from}"
        seen = prepared.training_content_ids(self.train.splits, inputs.extras.values(), earlier, who)
        classes, taught = prepared.dataset.classes, self._taught_classes(prepared, inputs)
        zero_shot = plan_zero_shot(self.action, classes, taught, start.card if start else None)
        return ModelCard(
            classes=tuple(zero_shot.phrases if zero_shot else classes),
            multi_label=multi_label,
            background=not multi_label and self.train.detected is not None,
            store=self.store,
            clip=self.clip,
            action=self.action,
            # A custom backbone's code is the workspace's, which may have been edited since.
            blueprint=start.card.blueprint
            if start and self.action.backbone.kind != "custom"
            else resolve_backbone_spec(self.action.backbone, inputs.root),
            bank_width=inputs.bank.features.shape[1] if inputs.bank else 0,
            bank_model=bank_model,
            full_precision=self.train.precision == "fp32",
            training_videos=seen,
            final=self.train.final,
            zero_shot=zero_shot,
        )

    def _taught_classes(self, prepared: PreparedDataset, inputs: TrainInputs) -> set[str]:
        """Return the classes of which the training has an example, even if only in a mirrored clip."""
        own = training_clips(prepared.dataset, self.train, self.seed).subsample(self.train.every)
        datasets = [own, *(extra.dataset.of_split("train") for extra in inputs.extras.values())]
        occurring = {name for dataset in datasets for name, count in dataset.class_counts().items() if count}
        return occurring.union(*(pair for pair in self.clip.flip_swaps if self.clip.flip and occurring & set(pair)))

    def flat(self) -> dict[str, Any]:
        """Return every setting by its dotted key. `sweep.space` and `action.phrases` are one each, as JSON."""
        tree = self.model_dump(mode="json")
        for section, key in (("sweep", "space"), ("action", "phrases")):
            tree[section][key] = json.dumps(tree[section][key])
        return flatten(tree)


def load_settings(path: Path, arguments: Sequence[str] = ()) -> Settings:
    """Load a `params.yaml`, with `key=value` arguments on top."""
    return settings_from(read_params(path), arguments)


def read_params(path: Path) -> dict[str, Any]:
    """Parse a `params.yaml` without validating it."""
    tree = _parse_yaml(path, str(path)) or {}
    if not isinstance(tree, dict):
        raise UserError(f"{path} should hold `key: value` lines.")
    return tree


def settings_from(params: dict[str, Any], arguments: Sequence[str]) -> Settings:
    """Validate parsed `params` with `key=value` arguments on top. Raise a `UserError` that lists every mistake."""
    tree = _unshared(params)
    for key, text in _pairs(arguments):
        section, last = section_of(tree, key)
        section[last] = _parse_yaml(text, f"{key}={text}")
    if leaks := [key for key, value in flatten(tree).items() if SECRET_PATTERN.search(str(value))]:
        raise UserError(
            f"{leaks[0]} has a password or a signature in it, and settings go into every run and model. "
            "Download the file to data/external/, and name it there."
        )
    try:
        settings = Settings.model_validate(tree)
    except ValidationError as error:
        messages = [line for detail in error.errors() for line in _explain(detail)]
    else:
        if not (messages := list(_find_mistakes(settings))):
            return settings
    raise UserError("\n  ".join(["The settings (params.yaml and the arguments) are not valid:", *messages]))


def section_of(tree: Any, key: str) -> tuple[Any, str]:
    """Return the mapping that holds a dotted key, creating it if need be, and the key's last part."""
    *sections, last = key.split(".")
    for name in sections:
        if not isinstance(tree.get(name), dict):
            tree[name] = {}
        tree = tree[name]
    return tree, last


def _unshared(tree: Any) -> Any:
    """Copy the tree so that a YAML anchor and its aliases are separate, and setting one leaves the others."""
    return {key: _unshared(value) for key, value in tree.items()} if isinstance(tree, dict) else tree


def _pairs(arguments: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Parse `key=value`, and also `--key value`, which is how `mlflow run` passes its parameters."""
    remaining = iter(arguments)
    for argument in remaining:
        key, equals, inline = argument.removeprefix("--").partition("=")
        value = inline if equals else next(remaining, None) if argument.startswith("--") else None
        if value is None:
            raise UserError(f"Write settings as key=value, such as train.steps=100, not as {argument!r}.")
        yield key, value


def _parse_yaml(source: Path | str, name: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(source)
    except YAMLError as error:
        raise UserError(f"{name} is not valid YAML: {error}") from error


def _keys_near(where: tuple[str, ...]) -> list[str]:
    """Return the keys that a misspelt one may have meant: those of its member if it is in one, and otherwise all."""
    members = {"detector": MemberSettings, "propose": SourceSettings, "action": JoinedMemberSettings}
    if "members" not in where[:-2]:
        return list(Settings().flat())
    member = ".".join(map(str, where[: where.index("members") + 2]))
    return list(flatten(members[where[0]]().model_dump(), f"{member}."))


def _explain(detail: Any) -> Iterator[str]:
    key = ".".join(map(str, detail["loc"]))
    if detail["type"] != "extra_forbidden":
        yield f"{key}: {detail['msg']}".removeprefix(": ") + (
            "" if detail["type"] == "value_error" else f", not {detail['input']!r}"
        )
        return
    known = _keys_near(detail["loc"])
    for unknown in flatten({key: detail["input"]}) or [key]:
        same_name = [name for name in known if name.rpartition(".")[2] == unknown.rpartition(".")[2]]
        nearest = get_close_matches(unknown, same_name or known, n=1, cutoff=0)[0]
        yield f"{unknown}: no such setting. Did you mean {nearest}?"


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested mappings into one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) and value else {f"{prefix}{key}": value}
    return flat


def _find_mistakes(settings: Settings) -> Iterator[str]:
    """Yield a line for each value that has the right type but can only be a mistake.

    These checks apply only to params.yaml and the arguments. They are not validators of the sections, because a model's
    card holds some sections, and a model that was trained with such a value must still open.
    """
    for key, value in settings.flat().items():
        if not key.startswith(MAY_BE_BLANK):
            yield from (f"{key}: {reason}, not {value!r}" for reason in _value_mistakes(key, value))
    if settings.action.frozen and not settings.train.views and (settings.clip.flip or settings.clip.jitter):
        yield "train.views: 0 trains with no augmentation, so it should be at least 1 for clip.flip or clip.jitter"
    for number, rule in enumerate(settings.rescore.company):
        if rule.together == rule.alone:
            yield f"rescore.company.{number}: `together` and `alone` should differ, but both are {rule.alone!r}"
    if settings.sweep.search == "grid":
        for key, axis in settings.sweep.space.items():
            if not isinstance(axis, SearchRange) and _has_repeats(map(repr, axis)):
                yield f"sweep.space.{key}: a grid should list each value once, not {axis!r}"


def _value_mistakes(key: str, value: Any) -> Iterator[str]:
    items = value if isinstance(value, list) else [value]
    if _has_blank_text(value):
        yield "A name should not be empty"
    if key.endswith(ABOVE_ZERO) and any(item <= 0 for item in items):
        yield "Each number should be greater than 0"
    if key.endswith(NO_REPEATS) and _has_repeats(items):
        yield "Each entry should be listed once"
    if key.endswith("pictures.short_sides") and min(items) < MIN_SHORT_SIDE:
        yield f"Each side should be at least {MIN_SHORT_SIDE} pixels"
    if key == "action.backbone.temporal_kernels" and any(item < 1 or item % 2 == 0 for item in items):
        yield "Each kernel must be odd and positive"
    if key == "action.exclusive" and len(items) == 1:
        yield "A softmax over one class always gives 1, so it should name at least two"
    if key == "evaluate.classes" and not items:
        yield "It should name at least one class, or be null for all"
    if key == "promote.max_class_drop" and value > 1:
        yield "AP runs from 0 to 1, so it should be at most 1"
    if key == "seed" and value >= 2**64:
        yield "torch needs it to be below 2**64"
    if key == "name" and not any(letter.isalnum() for letter in value):
        yield "It should have a letter or a digit"


def _has_blank_text(value: Any) -> bool:
    if isinstance(value, list | dict):
        return any(map(_has_blank_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and not value.strip()


def _has_repeats(items: Iterable[object]) -> bool:
    return any(count > 1 for count in Counter(items).values())
