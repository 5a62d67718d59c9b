"""Models small enough for tests."""

from pathlib import Path

from actorlab.components.action.task import ActionTask
from actorlab.components.detection.task import DetectorTask
from actorlab.components.settings import load_settings
from actorlab.components.video.ingest import StoreSettings

ROOT = Path(__file__).parents[1]


def sample_settings(*overrides):
    return load_settings(ROOT / "components/recipes/sample.yaml", overrides)


def action_task(prepared, *overrides):
    settings = sample_settings(*overrides)
    return ActionTask(prepared, settings.model_card(prepared), settings.train), settings.train


def detector_task(prepared, *overrides, **options):
    settings = sample_settings(*overrides).detector.members["near"]
    return DetectorTask(settings, prepared, StoreSettings(), **options), settings.train


class Recorder(dict):
    """A reporter that keeps each step's metrics."""

    def report(self, step, metrics):
        self[step] = metrics


def save_random_detector(folder, labels=("person", "dog")):
    """A real DETR, tiny and untrained, to which everything is the first of its labels."""
    import torch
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
