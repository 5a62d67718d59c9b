"""Training an action model, as a task for the one loop."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import pandas as pd
import torch
from torch import nn

from actorlab.core.executor import Executor
from actorlab.core.paths import StoragePath
from actorlab.data.dataset import PreparedDataset
from actorlab.models.action.backbones.build import stage_numbers
from actorlab.models.action.batches import ActionBatch, ActorIndex, ClipSample, KeyframeIndex, PixelReader
from actorlab.models.action.card import MODEL_CARD_FILE, ModelCard, flipped_class_indices
from actorlab.models.action.evaluator import Validation
from actorlab.models.action.feature_bank import FeatureBank, Memory
from actorlab.models.action.feature_cache import FeatureReader, Looks
from actorlab.models.action.init_checkpoint import InitCheckpoint
from actorlab.models.action.network import ActionNetwork, ActionSettings, Standardiser
from actorlab.models.action.train_set import ActionTrainSet, ActionTrainSettings
from actorlab.models.weights import StateDict, save_model
from actorlab.training.hardware import Hardware
from actorlab.training.task import TrainTask
from actorlab.video.clips import ClipSettings, Cropper, ViewSpec, crop_in_process

MEASURED_KEYFRAMES = 1000
STEPS_WORTH_COMPILING = 2000  # it takes minutes


@dataclass(frozen=True)
class TrainInputs:
    """What a training may need beside its dataset."""

    root: Path  # where the settings' paths start
    cache_dir: StoragePath  # for a frozen backbone's features
    init_checkpoint: InitCheckpoint | None = None
    extras: Mapping[str, PreparedDataset] = field(default_factory=dict)
    proposals: pd.DataFrame | None = None  # on the training keyframes
    bank: FeatureBank | None = None
    spread: Executor = map


class LabelledBatch(NamedTuple):
    inputs: ActionBatch
    keyframes: list[int]
    counts: list[int] | None  # of their people, on the host; None for a batch that the memory is not to keep
    actions: torch.Tensor  # bool (people, outputs)
    labelled: torch.Tensor  # where `actions` is known


class ActionTask(TrainTask[LabelledBatch]):
    unit, score_name = "boxes", "map"

    def __init__(
        self, prepared: PreparedDataset, card: ModelCard, train: ActionTrainSettings, supplies: TrainInputs, seed: int
    ) -> None:
        self.card, self._train = card, train
        # ZeRO 3's workers must run the backbone equally often, and a RoI model runs it once for each shape of frame.
        self.max_micro_batch = 1 if train.zero == 3 and card.action.actor == "roi" else None
        self._bank = supplies.bank
        self._objective = card.objective
        swapped = flipped_class_indices(list(card.classes), card.clip)
        self._mirrored = np.append(swapped, len(swapped)) if card.background else swapped
        examples = ActionTrainSet.of(prepared, train, supplies.extras, supplies.proposals)
        self._actions = card.with_background(examples.actions, ~examples.actions.any(axis=1))
        self._labelled = card.with_background(examples.labelled, True)
        # Interaction counts people, so it must see each once: by their true box, or by a detection of them.
        self._persons = examples.people.person.to_numpy() if card.action.interaction.blocks else None
        keyframes = KeyframeIndex(examples.people)
        self.pool = examples.pool(keyframes, train, card.action.max_people, self._persons)

        network = _first_network(card, supplies, seed)  # here, so that no worker needs the workspace or a hub
        self._actor_width, self._rates = network.actor_width, _rates(network, card.action)

        def reader(keyframes: KeyframeIndex, looks: Looks, in_order: bool = True) -> PixelReader | FeatureReader:
            pixels = PixelReader(keyframes, examples.entries, card.input_spec, in_order or card.action.frozen)
            if not card.action.frozen:
                return pixels
            return FeatureReader(pixels, looks, card, network, supplies.cache_dir, supplies.spread, train.loaders)

        self._validation = None
        if not train.final:
            self._validation = Validation(prepared.dataset, card, train.validation_keyframes, reader)
        self._reader = reader(keyframes, partial(_kept_looks, card.clip, train.views), in_order=False)
        self._standardise(network)
        self._first_weights = network.state_dict()

    def build_model(self) -> nn.Module:
        network = self.card.build()
        network.load_state_dict(self._first_weights)
        return network

    def maybe_compile(self, model: nn.Module, hardware: Hardware) -> bool:
        assert isinstance(model, ActionNetwork)
        train, pays = self._train, hardware.device.type == "cuda" and self._train.steps >= STEPS_WORTH_COMPILING
        wanted = pays if train.compile is None else train.compile
        if compiled := wanted and can_compile(self.card.action, self.card.clip, train):
            model.encoder.compile_for_training()
        return compiled

    def lr_scale(self, parameter_name: str) -> float:
        return self._rates.get(parameter_name, 1.0)

    def load(
        self,
        samples: np.ndarray,
        seed: list[int],
        cropper: Cropper = crop_in_process,
        global_batch: np.ndarray | None = None,
    ) -> LabelledBatch:
        return self._read(self._picks(samples, seed), seed, cropper)

    def largest_sample(self) -> LabelledBatch:
        (pick,) = self._picks(self.pool.loss_terms.argmax(keepdims=True), [0])
        if isinstance(self._reader, PixelReader):
            pick = pick._replace(view=ViewSpec(max(self.card.clip.size)))
        return self._read([pick], [0], crop_in_process)._replace(counts=None)

    def describe(self, samples: np.ndarray) -> list[str]:
        keyframes, numbers = self._reader.keyframes, self._keyframes_of(samples)
        return [f"{keyframes.videos[keyframes.video_of[n]]} at {keyframes.seconds[n]:g} s" for n in numbers]

    def files_needed(self, samples: np.ndarray) -> list[StoragePath]:
        videos = pd.unique(self._reader.keyframes.video_of[self._keyframes_of(samples)])
        return [file for video in videos for file in self._reader.files_of(video)]

    def summed_loss(self, model: Callable[..., Any], batch: LabelledBatch) -> torch.Tensor:
        inputs = batch.inputs
        if self._memory:  # it changes at every step, so a loader, which works ahead, cannot read it
            inputs = inputs._replace(memory=self._memory.read(batch.keyframes)).to(batch.actions.device)
        logits, actors = model(inputs)
        if self._memory and batch.counts:
            for keyframe, people in zip(batch.keyframes, actors.split(batch.counts), strict=True):
                self._memory.note(keyframe, people)
        return self._objective.loss(logits, batch.actions, batch.labelled)

    def end_step(self, loss_share: torch.Tensor) -> None:
        if self._memory:
            self._memory.end_step(float(loss_share))

    def state(self) -> StateDict:
        return self._memory.state() if self._memory else {}

    def validate(self, model: nn.Module, hardware: Hardware) -> float | None:
        assert isinstance(model, ActionNetwork)
        return self._validation.frame_map(model, hardware, self._bank) if self._validation else None

    def save(self, model: nn.Module, folder: Path) -> None:
        save_model(model, self.card, MODEL_CARD_FILE, folder)

    @cached_property
    def _memory(self) -> Memory | None:
        settings = self.card.action.interaction
        return Memory(self._reader.keyframes, settings, self._actor_width) if settings.has_memory else None

    def _read(self, picks: list[ClipSample], seed: list[int], cropper: Cropper) -> LabelledBatch:
        actions, labelled = (
            torch.from_numpy(np.concatenate([self._as_seen(matrix, pick) for pick in picks]))
            for matrix in (self._actions, self._labelled)
        )
        keyframes, chosen = self._reader.keyframes, [pick.keyframe for pick in picks]
        bank = self._bank.read(keyframes, chosen) if self._bank else None
        inputs = ActionBatch(self._reader.read(picks, cropper), _seeded_seating(keyframes, picks, seed), bank)
        return LabelledBatch(inputs, chosen, [len(pick.rows) for pick in picks], actions, labelled)

    def _keyframes_of(self, samples: np.ndarray) -> np.ndarray:
        return self._reader.keyframes.keyframe_of[samples] if self._train.batch_of == "boxes" else samples

    @torch.no_grad()
    def _standardise(self, network: ActionNetwork) -> None:
        """A model that is started from keeps its own statistics, which its head has learnt."""
        standardiser, count = network.standardiser, len(self._reader.keyframes.counts)
        if isinstance(standardiser, Standardiser) and not standardiser.mean.any():
            picks = [self._pick(number, [0]) for number in range(0, count, 1 + count // MEASURED_KEYFRAMES)]
            features = network.encode(ActionBatch(self._reader.read(picks), ActorIndex.of(picks)))
            standardiser.fit(network.pool_time_axis(features.actors))

    def _picks(self, samples: np.ndarray, seed: list[int]) -> list[ClipSample]:
        numbers = self._keyframes_of(samples)
        if self._train.batch_of == "boxes":
            return [self._pick(number, seed, samples[numbers == number]) for number in np.unique(numbers)]
        return [self._pick(number, seed) for number in numbers]

    def _pick(self, keyframe: int, seed: list[int], rows: np.ndarray | None = None) -> ClipSample:
        clip, keyframes, rng = self.card.clip, self._reader.keyframes, np.random.default_rng([*seed, 1 + keyframe])
        if isinstance(self._reader, FeatureReader):
            look = self._reader.looks_at(keyframe)[rng.integers(self._train.views)]
        else:  # one size for the whole step, so that its crops stack
            size = int(np.random.default_rng(seed).choice(clip.size))
            look = ViewSpec(size, clip.flip and rng.random() < 0.5, (int(rng.integers(2**63)),))
        if rows is None:
            rows = rng.permutation(keyframes.rows_of(keyframe))
            if self._persons is not None:
                rows = rows[np.sort(np.unique(self._persons[rows], return_index=True)[1])]
            rows = rows[: self.card.action.max_people]
        return ClipSample(int(keyframe), rows, look)

    def _as_seen(self, matrix: np.ndarray, pick: ClipSample) -> np.ndarray:
        return matrix[pick.rows][:, self._mirrored] if pick.view.flip else matrix[pick.rows]


def can_compile(action: ActionSettings, clip: ClipSettings, train: ActionTrainSettings) -> bool:
    """Whole frames, or several sizes, have more shapes than torch will compile."""
    fixed_shapes = action.actor == "crop" and len(set(clip.size)) == 1
    ours = action.backbone.kind in ("inflated", "i3d", "slowfast")
    return fixed_shapes and ours and not action.frozen and train.zero < 3


def _first_network(card: ModelCard, supplies: TrainInputs, seed: int) -> ActionNetwork:
    torch.manual_seed(seed)
    network = card.build(None if supplies.init_checkpoint else supplies.root)
    if supplies.init_checkpoint:
        supplies.init_checkpoint.load_into(network, card)
    return network


def _seeded_seating(keyframes: KeyframeIndex, picks: list[ClipSample], seed: list[int]) -> ActorIndex:
    """With dropout's seeds, which are drawn for a whole keyframe, however its people are shared out."""
    people, clips = [], []
    for pick in picks:
        everyone = keyframes.rows_of(pick.keyframe)
        seeds = np.random.default_rng([*seed, 1 + pick.keyframe, 1]).integers(2**32, size=len(everyone) + 1)
        people.append(seeds[np.searchsorted(everyone, pick.rows)])
        clips.append(seeds[-1])
    person_seeds, clip_seeds = torch.from_numpy(np.concatenate(people)), torch.tensor(clips)
    return ActorIndex.of(picks)._replace(person_seeds=person_seeds, clip_seeds=clip_seeds)


def _rates(network: ActionNetwork, action: ActionSettings) -> dict[str, float]:
    """The share of the learning rate, for the parameters that do not get all of it."""
    backbone = network.encoder.backbone
    decays = [action.backbone.layer_decay**above for above in reversed(range(len(backbone.stages) or 1))]
    rates = {f"encoder.backbone.{name}": action.backbone_lr * decays[n] for name, n in stage_numbers(backbone).items()}
    return rates | {
        name: action.interaction.lr for name, _ in network.named_parameters() if name.startswith("interaction.")
    }


def _kept_looks(clip: ClipSettings, views: int, video: str, seconds: float) -> list[ViewSpec]:
    """They follow from the video and the time alone, so a video's features outlive changes to the others."""
    of_video, of_moment = (crc32(text.encode()) for text in (video, f"{video} {seconds:.3f}"))
    sizes = [clip.size[(of_video + view) % len(clip.size)] for view in range(views)]  # alike in a video, to stack
    return [ViewSpec(size, clip.flip and (of_moment + n) % 2 == 1, (n, of_moment)) for n, size in enumerate(sizes)]
