"""Models small enough for tests."""

from dataclasses import replace
from pathlib import Path

import torch

from actorlab.config.settings import load_settings
from actorlab.data.dataset import Dataset, PreparedDataset
from actorlab.models.action.card import MODEL_CARD_FILE
from actorlab.models.action.feature_bank import StoredFeatureBank
from actorlab.models.action.init_checkpoint import InitCheckpoint
from actorlab.models.action.model import FIRST_STAGE_DIR, ActionModel, copy_model
from actorlab.models.action.task import ActionTask, TrainInputs
from actorlab.models.detection.sources import ground_truth_boxes
from actorlab.models.detection.task import DetectorTask
from actorlab.models.weights import save_model
from actorlab.runtime.ray.training import TrainingSpec, train_on_cluster
from actorlab.training.loop import train
from actorlab.video.store import StoreSettings, ingest

ROOT = Path(__file__).parents[1]


def sample_settings(*overrides, recipe="sample"):
    return load_settings(ROOT / f"components/actorlab/config/recipes/{recipe}.yaml", overrides)


def own_backbone(answer):
    """The source of a user's module, whose backbone `Own` returns this expression of its `maps`."""
    return f"""
import torch
from torch import nn
from actorlab.backbone import Backbone

class Own(Backbone):
    def __init__(self, frames, pretrained):
        super().__init__()
        self.conv = nn.Conv3d(3, 8, (1, 4, 4), (1, 4, 4))
        self.width, self.stride, self.stages = 8, 4, [self.conv]

    def forward(self, clips):
        maps = self.conv(clips.permute(0, 4, 1, 2, 3) / 255).permute(0, 2, 3, 4, 1)
        return {answer}
"""


def hungry_backbone(most_clips):
    """The source of a user's module, whose backbone `Own` runs out of memory if it trains on more clips at once."""
    wanted = f"2**50 if self.training and len(clips) > {most_clips} else 0"
    return own_backbone(f"maps + maps.new_empty({wanted}).sum()")


def stored_sample(folder, store):
    """The small sample in `folder`, in a clip store and split."""
    dataset = Dataset.load(folder)
    for video, media in dataset.media(folder).items():
        ingest(media, store / video, StoreSettings())
    videos = dataset.videos.assign(split=["train"] * 4 + ["val"] * 2 + ["test"] * 2)
    return PreparedDataset(replace(dataset, videos=videos), {video: store / video for video in videos.video})


def action_task(prepared, *overrides, recipe="sample", root=ROOT, start=None, bank_model=None, **inputs):
    settings = sample_settings(*overrides, recipe=recipe)
    cache_dir = (next(iter(prepared.entries.values())).parent if root == ROOT else root) / "kept"
    train_inputs = TrainInputs(root, cache_dir, start and InitCheckpoint.open(start, settings.action), **inputs)
    card = settings.model_card(prepared, train_inputs, bank_model)
    task = ActionTask(prepared, card, settings.train, train_inputs, settings.seed)
    return task, settings.train.with_schedule_for(len(task.pool.loss_terms))


def fit(task, settings, folder, first_stage=None):
    """Train in this process. The model is left in `folder / "model"`."""
    copy_model(train(task, settings, 0, folder / "checkpoints", Recorder()), folder / "model")
    if first_stage:
        copy_model(first_stage, folder / "model" / FIRST_STAGE_DIR)
    return ActionModel.load(folder / "model")


def on_cluster(*job):
    """As `train`, on a private Ray cluster."""
    best = []
    train_on_cluster([TrainingSpec("action", *job, best.append)])
    return best[0]


def with_bank(prepared, first_stage, folder, *overrides, recipe="sample", **inputs):
    """The second stage, on a bank of the true boxes."""
    settings = sample_settings(*overrides, recipe=recipe).action.bank
    everyone = ground_truth_boxes(prepared.dataset)
    ActionModel.load(first_stage).write_bank(folder / "bank", everyone, prepared.entries, settings, folder / "kept")
    task, train_settings = action_task(
        prepared, *overrides, recipe=recipe, bank=StoredFeatureBank(folder / "bank", settings), **inputs
    )
    return fit(task, train_settings, folder, first_stage)


def save_random_action_model(prepared, folder, *overrides, **card):
    """Untrained, with no weight left at zero, so that every part of it counts."""
    settings = sample_settings(*overrides)
    card = settings.model_card(prepared, TrainInputs(ROOT, folder)).model_copy(update=card)
    if settings.action.has_bank:
        first_stage = save_random_action_model(prepared, folder.with_name(f"{folder.name}-first"), "action.scene=none")
        card = card.model_copy(update={"bank_width": ActionModel.load(first_stage).network.actor_width})
    torch.manual_seed(0)
    network = card.build()
    for parameter in network.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    save_model(network, card, MODEL_CARD_FILE, folder)
    if settings.action.has_bank:
        copy_model(first_stage, folder / FIRST_STAGE_DIR)
    return folder


def detector_task(prepared, *overrides, **options):
    settings = sample_settings(*overrides).detector.members["near"]
    return DetectorTask(settings, prepared, StoreSettings(), **options), settings.train


def distance(first, second):
    """The largest difference between two models' weights."""
    assert first.keys() == second.keys()
    return max((first[name] - second[name]).abs().max().item() for name in first)


class Recorder(dict):
    """A reporter that keeps each step's metrics."""

    def report(self, step, metrics):
        self[step] = self.get(step, {}) | metrics


def save_random_detector(folder, labels=("person", "dog")):
    """A real DETR, tiny and untrained, to which everything is the first of its labels."""
    import transformers

    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_indices=[2])
    config = transformers.DetrConfig(
        backbone_config=backbone,
        d_model=16,
        encoder_layers=1,
        decoder_layers=1,
        encoder_ffn_dim=16,
        decoder_ffn_dim=16,
        num_queries=3,
        id2label=dict(enumerate(labels)),
    )
    torch.manual_seed(0)
    model = transformers.DetrForObjectDetection(config)
    model.class_labels_classifier.bias.data[0] = 3
    model.save_pretrained(folder)
    transformers.DetrImageProcessor(size={"shortest_edge": 64, "longest_edge": 128}).save_pretrained(folder)
    return folder


def save_random_image_model(folder, family):
    """A real transformers model, tiny and untrained."""
    import transformers

    attention = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    vision = attention | {"intermediate_size": 32}
    text = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    towers = {"text_config": text | {"vocab_size": 257, "eos_token_id": 256, "max_position_embeddings": 77}}
    integration = {"mit_hidden_size": 8, "mit_intermediate_size": 16, "mit_num_attention_heads": 2}
    predictor = {"pred_hidden_size": 12, "pred_num_hidden_layers": 1, "pred_num_attention_heads": 1}
    options = {
        "dinov2": attention,
        "vit": attention | {"intermediate_size": 64},
        "videomae": attention | {"intermediate_size": 64, "num_frames": 4, "use_mean_pooling": False},
        "vjepa2": attention | {"hidden_size": 24, "crop_size": 32, "frames_per_clip": 4, **predictor},
        "xclip": towers | {"vision_config": vision | integration | {"num_frames": 4}, "projection_dim": 8},
        "siglip": towers | {"vision_config": vision},
        "resnet": {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        "mobilenet_v1": {"depth_multiplier": 0.25},
        "swin": {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 2, "image_size": 32},
    }
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **options[family])).eval()
    model.save_pretrained(folder)
    processor = transformers.VJEPA2VideoProcessor if family == "vjepa2" else transformers.ViTImageProcessor
    processor(image_mean=[0.5, 0.4, 0.3], image_std=[0.25] * 3).save_pretrained(folder)
    if "text_config" in options[family]:
        _save_letter_tokenizer(folder)
    return model


def _save_letter_tokenizer(folder):
    import tokenizers
    import transformers

    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(n): n for n in range(256)} | {"<end>": 256}, []))
    letters.post_processor = tokenizers.processors.TemplateProcessing("$A <end>", special_tokens=[("<end>", 256)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=letters, pad_token="<end>").save_pretrained(folder)


def joined_backbone(folder):
    """The setting for a tiny X-CLIP joined with a tiny SigLIP, which are saved in `folder`."""
    for family in ("xclip", "siglip"):
        save_random_image_model(folder / family, family)
    xclip, siglip = (f"kind: {family}, name: '{folder / family}'" for family in ("xclip", "siglip"))
    return f"action.backbone={{kind: joined, members: {{xclip: {{{xclip}}}, siglip: {{{siglip}, frames: 2}}}}}}"
