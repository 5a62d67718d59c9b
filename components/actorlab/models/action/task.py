"""Training an action model: the task that the training loop draws batches and losses from."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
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
from actorlab.models.action.backbones.build import KINDS, stages_above
from actorlab.models.action.backbones.lora import add_adapters, merged_weights
from actorlab.models.action.batches import ActionBatch, ActorIndex, ClipSample, KeyframeIndex, PixelReader
from actorlab.models.action.card import MODEL_CARD_FILE, ModelCard, flipped_class_indices
from actorlab.models.action.evaluator import Validator
from actorlab.models.action.feature_bank import AsyncMemory, FeatureBank
from actorlab.models.action.feature_cache import FeatureReader, ViewsOfKeyframe
from actorlab.models.action.heads.layers import Standardiser
from actorlab.models.action.init_checkpoint import InitCheckpoint
from actorlab.models.action.network import ActionNetwork, ActionSettings
from actorlab.models.action.train_set import ActionTrainSet, ActionTrainSettings
from actorlab.models.action.zero_shot import fill_zero_shot_head
from actorlab.models.weights import StateDict, save_model
from actorlab.training.hardware import Hardware
from actorlab.training.task import TrainTask
from actorlab.video.clips import ClipSettings, Cropper, ViewSpec, crop_in_process

STANDARDISER_KEYFRAMES, STANDARDISER_PEOPLE = 1000, 5000  # about the most on which its statistics are measured
MIN_STEPS_TO_COMPILE = 2000  # compiling takes minutes
ZERO_SHOT_LR = 10  # its one gain must be able to reach 0 within a short training

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainInputs:
    """What an action training may need beside its dataset and settings."""

    root: Path  # the folder that the settings' paths are relative to
    cache_dir: StoragePath  # for a frozen backbone's features
    init_checkpoint: InitCheckpoint | None = None
    extras: Mapping[str, PreparedDataset] = field(default_factory=dict)
    proposals: pd.DataFrame | None = None  # on the training keyframes
    bank: FeatureBank | None = None
    executor: Executor = map


class LabelledBatch(NamedTuple):
    """A training batch: the network's inputs and their labels."""

    inputs: ActionBatch
    keyframes: list[int]
    counts: list[int] | None  # of each keyframe's people; None if the memory must not record this batch
    actions: torch.Tensor  # bool (people, outputs)
    labelled: torch.Tensor  # bool, of that shape: where `actions` is known


class ActionTask(TrainTask[LabelledBatch]):
    """The samples, network, loss and validation of an action model."""

    unit, score_name = "boxes", "map"

    def __init__(
        self, prepared: PreparedDataset, card: ModelCard, train: ActionTrainSettings, inputs: TrainInputs, seed: int
    ) -> None:
        self.card, self._train = card, train
        # ZeRO 3's workers must run the backbone equally often, and a RoI model runs it once for each shape of frame.
        self.max_micro_batch = 1 if train.zero == 3 and card.action.actor == "roi" else None
        self._bank = inputs.bank
        self._objective = card.objective
        swapped = flipped_class_indices(list(card.classes), card.clip)
        self._flipped_outputs = np.append(swapped, len(swapped)) if card.background else swapped
        # An untrained class that the dataset lacks is one that no video is labelled for.
        prepared = replace(prepared, dataset=prepared.dataset.with_manifest(classes=dict.fromkeys(card.classes)))
        train_set = ActionTrainSet.collect(
            prepared, train, inputs.extras, inputs.proposals, seed, card.untrained_classes
        )
        self._actions = card.with_background(train_set.actions, ~train_set.actions.any(axis=1))
        self._labelled = card.with_background(train_set.labelled, True)
        # Interaction counts people, so it must see each once: by their true box, or by a detection of them.
        self._persons = train_set.people.person.to_numpy() if card.action.interaction.blocks else None
        keyframes = KeyframeIndex(train_set.people)
        self.pool = train_set.sample_pool(keyframes, train, card.action.max_people, self._persons)

        network = _initial_network(card, inputs, seed)  # here, so that no worker needs the workspace or a hub
        self._actor_width, self._lr_scales = network.actor_width, _lr_scales(network, card.action)

        def reader(
            keyframes: KeyframeIndex, views: ViewsOfKeyframe, in_order: bool = True
        ) -> PixelReader | FeatureReader:
            pixels = PixelReader(keyframes, train_set.entries, card.input_spec, in_order or card.action.frozen)
            if not card.action.frozen:
                return pixels
            return FeatureReader(pixels, views, card, network, inputs.cache_dir, inputs.executor, train.loaders)

        self._validator = None
        if not train.final:
            self._validator = Validator(prepared.dataset, card, train.validation_keyframes, reader)
        self._reader = reader(keyframes, partial(_cached_views, card.clip, train.views), in_order=False)
        self._fit_standardiser(network)
        self._first_weights = network.state_dict()

    def build_model(self) -> nn.Module:
        """Build the network, with the same initial weights on every worker."""
        network = _with_adapters(self.card.build(), self.card)
        network.load_state_dict(self._first_weights)
        return network

    def maybe_compile(self, model: nn.Module, hardware: Hardware) -> bool:
        """Compile the backbone if that is possible and wanted, and return whether it was compiled."""
        assert isinstance(model, ActionNetwork)
        train = self._train.with_schedule_for(len(self.pool.loss_terms))
        worthwhile = hardware.device.type == "cuda" and train.steps >= MIN_STEPS_TO_COMPILE
        wanted = worthwhile if train.compile is None else train.compile
        if compiled := wanted and can_compile(self.card.action, self.card.clip, train):
            model.encoder.compile_for_training()
        return compiled

    def lr_scale(self, parameter_name: str) -> float:
        """Return a parameter's fraction of the learning rate."""
        return self._lr_scales.get(parameter_name, 1.0)

    def load(
        self,
        samples: np.ndarray,
        seed: list[int],
        cropper: Cropper = crop_in_process,
        global_batch: np.ndarray | None = None,
    ) -> LabelledBatch:
        """Read and augment a batch of the pool's samples."""
        return self._read(self._draw_clips(samples, seed), seed, cropper)

    def largest_sample(self) -> LabelledBatch:
        """Load the sample with the most people at the largest size, to measure memory."""
        (clip,) = self._draw_clips(self.pool.loss_terms.argmax(keepdims=True), [0])
        if isinstance(self._reader, PixelReader):
            clip = clip._replace(view=ViewSpec(max(self.card.clip.size)))
        return self._read([clip], [0], crop_in_process)._replace(counts=None)

    def describe(self, samples: np.ndarray) -> list[str]:
        """Name each sample's video and time."""
        keyframes, numbers = self._reader.keyframes, self._keyframes_of(samples)
        return [f"{keyframes.videos[keyframes.video_of[n]]} at {keyframes.seconds[n]:g} s" for n in numbers]

    def files_needed(self, samples: np.ndarray) -> list[StoragePath]:
        """Return the files that loading these samples reads."""
        videos = pd.unique(self._reader.keyframes.video_of[self._keyframes_of(samples)])
        return [file for video in videos for file in self._reader.files_of(video)]

    def summed_loss(self, model: Callable[..., Any], batch: LabelledBatch) -> torch.Tensor:
        """Run the network, and return the loss summed over the batch's people."""
        inputs = batch.inputs
        if self._memory:  # it changes at every step, so a loader, which works ahead, cannot read it
            inputs = inputs._replace(memory=self._memory.read(batch.keyframes)).to(batch.actions.device)
        logits, actors = model(inputs)
        if self._memory and batch.counts:
            for keyframe, people in zip(batch.keyframes, actors.split(batch.counts), strict=True):
                self._memory.record(keyframe, people)
        return self._objective.loss(logits, batch.actions, batch.labelled)

    def end_step(self, loss_share: torch.Tensor) -> None:
        """Write the step's actor features to the memory, if there is one."""
        if self._memory:
            self._memory.end_step(float(loss_share))

    def state(self) -> StateDict:
        """Return the memory's tensors, for a checkpoint."""
        return self._memory.state() if self._memory else {}

    def validate(self, model: nn.Module, hardware: Hardware) -> float | None:
        """Return the validation frame-mAP, or None in a final training."""
        assert isinstance(model, ActionNetwork)
        return self._validator.frame_map(model, hardware, self._bank) if self._validator else None

    def save(self, model: nn.Module, folder: Path) -> None:
        """Write a model folder."""
        adapted = self.card.action.backbone.lora_rank
        save_model(merged_weights(model) if adapted else model, self.card, MODEL_CARD_FILE, folder)

    @cached_property
    def _memory(self) -> AsyncMemory | None:
        settings = self.card.action.interaction
        return AsyncMemory(self._reader.keyframes, settings, self._actor_width) if settings.has_memory else None

    def _read(self, clips: list[ClipSample], seed: list[int], cropper: Cropper) -> LabelledBatch:
        actions, labelled = (
            torch.from_numpy(np.concatenate([self._labels_in_view(matrix, clip) for clip in clips]))
            for matrix in (self._actions, self._labelled)
        )
        keyframes, chosen = self._reader.keyframes, [clip.keyframe for clip in clips]
        bank = self._bank.read(keyframes, chosen) if self._bank else None
        inputs = ActionBatch(self._reader.read(clips, cropper), _seeded_actor_index(keyframes, clips, seed), bank)
        return LabelledBatch(inputs, chosen, [len(clip.rows) for clip in clips], actions, labelled)

    def _keyframes_of(self, samples: np.ndarray) -> np.ndarray:
        return self._reader.keyframes.keyframe_of[samples] if self._train.batch_of == "boxes" else samples

    @torch.no_grad()
    def _fit_standardiser(self, network: ActionNetwork) -> None:
        """Fit the standardiser, unless the starting weights brought the statistics that their head learnt on."""
        standardiser, counts = network.standardiser, self._reader.keyframes.counts
        if isinstance(standardiser, Standardiser) and not standardiser.mean.any():
            every = 1 + max(len(counts) // STANDARDISER_KEYFRAMES, int(counts.sum()) // STANDARDISER_PEOPLE)
            clips = ([self._draw_clip(number, [0])] for number in range(0, len(counts), every))
            features = (network.encode(ActionBatch(self._reader.read(one), ActorIndex.of(one))) for one in clips)
            standardiser.fit(torch.cat([network.pool_time_axis(one.actors) for one in features]))

    def _draw_clips(self, samples: np.ndarray, seed: list[int]) -> list[ClipSample]:
        numbers = self._keyframes_of(samples)
        if self._train.batch_of == "boxes":
            return [self._draw_clip(number, seed, samples[numbers == number]) for number in np.unique(numbers)]
        return [self._draw_clip(number, seed) for number in numbers]

    def _draw_clip(self, keyframe: int, seed: list[int], rows: np.ndarray | None = None) -> ClipSample:
        """Draw a view of a keyframe and, unless `rows` names them, its people."""
        clip, keyframes, rng = self.card.clip, self._reader.keyframes, np.random.default_rng([*seed, 1 + keyframe])
        if isinstance(self._reader, FeatureReader):
            views = self._reader.views_at(keyframe)
            view = views[rng.integers(len(views))]
        else:  # one size for the whole step, so that its crops stack
            size = int(np.random.default_rng(seed).choice(clip.size))
            view = ViewSpec(size, clip.flip and rng.random() < 0.5, (int(rng.integers(2**63)),))
        if rows is None:
            rows = rng.permutation(keyframes.rows_of(keyframe))
            if self._persons is not None:
                rows = rows[np.sort(np.unique(self._persons[rows], return_index=True)[1])]
            rows = rows[: self.card.action.max_people]
        return ClipSample(int(keyframe), rows, view)

    def _labels_in_view(self, matrix: np.ndarray, clip: ClipSample) -> np.ndarray:
        """Return a clip's rows of a label matrix, with left and right classes swapped in a flipped view."""
        return matrix[clip.rows][:, self._flipped_outputs] if clip.view.flip else matrix[clip.rows]


def can_compile(action: ActionSettings, clip: ClipSettings, train: ActionTrainSettings) -> bool:
    """Tell whether the backbone can be compiled. Whole frames or several sizes give too many shapes for torch."""
    fixed_shapes = action.actor == "crop" and len(set(clip.size)) == 1
    return fixed_shapes and KINDS[action.backbone.kind].compilable and not action.frozen and train.zero < 3


def _initial_network(card: ModelCard, inputs: TrainInputs, seed: int) -> ActionNetwork:
    torch.manual_seed(seed)
    network = card.build(None if inputs.init_checkpoint else inputs.root)
    if inputs.init_checkpoint:
        inputs.init_checkpoint.load_into(network, card)
    if card.zero_shot:
        fill_zero_shot_head(network, card, inputs.root)
    if card.untrained_classes:
        log.info("With no example to train on, %s will be scored by description.", ", ".join(card.untrained_classes))
    return _with_adapters(network, card)


def _with_adapters(network: ActionNetwork, card: ModelCard) -> ActionNetwork:
    if rank := card.action.backbone.lora_rank:
        add_adapters(network.encoder.backbone, rank)
    return network


def _seeded_actor_index(keyframes: KeyframeIndex, clips: list[ClipSample], seed: list[int]) -> ActorIndex:
    """Index a batch's people, with dropout's seeds.

    The seeds are drawn for a whole keyframe, so they do not depend on how its people are divided among batches.
    """
    people, per_clip = [], []
    for clip in clips:
        everyone = keyframes.rows_of(clip.keyframe)
        seeds = np.random.default_rng([*seed, 1 + clip.keyframe, 1]).integers(2**32, size=len(everyone) + 1)
        people.append(seeds[np.searchsorted(everyone, clip.rows)])
        per_clip.append(seeds[-1])
    person_seeds, clip_seeds = torch.from_numpy(np.concatenate(people)), torch.tensor(per_clip)
    return ActorIndex.of(clips)._replace(person_seeds=person_seeds, clip_seeds=clip_seeds)


def _lr_scales(network: ActionNetwork, action: ActionSettings) -> dict[str, float]:
    """Return the fraction of the learning rate for each parameter that has its own."""
    rates = {
        f"encoder.backbone.{name}": action.backbone_lr * action.backbone.layer_decay**above
        for name, above in stages_above(network.encoder.backbone).items()
    }
    rates["zero_shot.gain"] = ZERO_SHOT_LR
    return rates | {
        name: action.interaction.lr for name, _ in network.named_parameters() if name.startswith("interaction.")
    }


def _cached_views(clip: ClipSettings, count: int, video: str, seconds: float) -> list[ViewSpec]:
    """Return `count` augmented views of a keyframe whose features are cached, or its test view if `count` is 0.

    They depend on the video and the time alone, so a video's features stay valid when other videos change.
    """
    if not count:
        return clip.test_views()[:1]
    video_hash, keyframe_hash = (crc32(text.encode()) for text in (video, f"{video} {seconds:.3f}"))
    sizes = [clip.size[(video_hash + view) % len(clip.size)] for view in range(count)]  # equal in a video, to stack
    return [
        ViewSpec(size, clip.flip and (keyframe_hash + n) % 2 == 1, (n, keyframe_hash)) for n, size in enumerate(sizes)
    ]
