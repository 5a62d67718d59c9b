"""Every recipe at full size, from random weights, and what the loop does only on a GPU."""

import gc
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny import Recorder, action_task, distance, fit, sample_settings, save_random_image_model, with_bank

import actorlab
from actorlab.models.action.model import ActionModel
from actorlab.models.detection.detector import CrowdDetector, HubDetector
from actorlab.models.detection.sources import ground_truth_boxes
from actorlab.models.detection.task import DetectorTask
from actorlab.pipeline.scaffold import recipe_names
from actorlab.training.hardware import Hardware
from actorlab.training.loop import train
from actorlab.video.store import StoreSettings, open_stored

pytestmark = pytest.mark.usefixtures("process_group")

FEW_STEPS = "steps=3", "warmup_steps=0", "log_every=1", "validation_keyframes=4", "lr=1e-4"
UNTRAINED = "action.start_from=null", "action.backbone.pretrained=false", "clip.flip_swaps=[[walk left, walk right]]"
FULL_SIZE = *UNTRAINED, "train.every=1", *(f"train.{one}" for one in FEW_STEPS)
SGD = "train.steps=8", "train.warmup_steps=0", "train.log_every=1", "train.optimizer=sgd", "train.lr=0.05"
MEMBERS = [(recipe, name) for recipe in recipe_names() for name in sample_settings(recipe=recipe).detector.members]
CPU = Hardware(torch.device("cpu"), bf16=False, loaders=0)


@pytest.fixture(autouse=True)
def free_memory():
    gc.collect()  # DeepSpeed's engine is full of cycles
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


@pytest.fixture(scope="module")
def towers(tmp_path_factory):
    """The default recipe's members at full size, with random weights, as a GPU host may not reach the hub."""
    folder = tmp_path_factory.mktemp("towers")
    for family in ("xclip", "siglip"):
        save_random_image_model(folder / family, family)  # for its tokenizer and its processor
        transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family)).save_pretrained(folder / family)
    return [f"action.backbone.members.{family}.name={folder / family}" for family in ("xclip", "siglip")]


def weights(task, settings, folder, until=None):
    return load_file(train(task, settings, 0, folder, Recorder(), until) / "model.safetensors")


@pytest.mark.parametrize("recipe", recipe_names())
def test_a_recipes_action_model_trains_and_scores_as_on_the_cpu(recipe, prepared, small_sample, request, tmp_path):
    overrides, inputs = list(FULL_SIZE), {"recipe": recipe, "proposals": ground_truth_boxes(prepared.dataset)}
    action = sample_settings(recipe=recipe).action
    if action.backbone.kind == "joined":
        overrides += [*request.getfixturevalue("towers"), "action.phrases={}"]
    if action.has_bank:
        fit(*action_task(prepared, *overrides, "action.bank={}", "action.scene=none", **inputs), tmp_path / "first")
        model = with_bank(prepared, tmp_path / "first/model", tmp_path, *overrides, **inputs)
    else:
        model = fit(*action_task(prepared, *overrides, **inputs), tmp_path)
    assert model.network.classifier.bias.is_cuda and model.network.classifier.bias.abs().min() > 0

    boxes = prepared.dataset.boxes[:2]
    predicted = actorlab.load(tmp_path / "model").predict(small_sample / "videos/test-00.mkv", boxes=boxes)
    assert predicted.score.between(0, 1, inclusive="neither").sum() == 2 * 7

    clip = model.card.clip.model_copy(update={"test_size": (model.card.clip.test_views()[0].size,), "test_flip": False})
    model = replace(model, card=model.card.model_copy(update={"clip": clip}))
    people = ground_truth_boxes(prepared.dataset)[:2]
    on_gpu = model.probabilities(people, prepared.entries)
    cpu_model = ActionModel(model.card, model.network.cpu(), CPU, model.first_stage)
    on_cpu = cpu_model.probabilities(people, prepared.entries)
    assert np.abs(on_gpu - on_cpu).max() < min(0.01, np.ptp(on_cpu) / 10)  # the GPU computes in bf16


@pytest.mark.parametrize(("recipe", "name"), MEMBERS)
def test_a_recipes_detector_trains(recipe, name, prepared, tmp_path):
    member = sample_settings(*(f"detector.train.{one}" for one in FEW_STEPS), recipe=recipe).detector.members[name]
    untrained = member.network.model_copy(update={"pretrained": False})
    task = DetectorTask(member.model_copy(update={"network": untrained}), prepared, StoreSettings())
    reports = Recorder()
    detector = CrowdDetector.load(train(task, member.train, 0, tmp_path, reports))
    assert all(math.isfinite(metrics["train/loss"]) for metrics in reports.values())
    (found,) = detector.detect(open_stored(prepared.entries["test-00"]), np.zeros(1))
    assert len(found) and 0 <= found.min() <= found.max() <= 1


def test_detr_finds_what_it_finds_on_the_cpu(prepared, tmp_path, monkeypatch):
    config = transformers.DetrConfig(backbone_config=transformers.ResNetConfig(), id2label={0: "person"})
    transformers.DetrForObjectDetection(config).save_pretrained(tmp_path)
    transformers.DetrImageProcessor().save_pretrained(tmp_path)
    video = open_stored(prepared.entries["test-00"])
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    (on_gpu,) = HubDetector(str(tmp_path)).detect(video, np.zeros(1))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    (on_cpu,) = HubDetector(str(tmp_path)).detect(video, np.zeros(1))
    assert len(on_cpu) == 100
    np.testing.assert_allclose(np.sort(on_gpu, axis=0), np.sort(on_cpu, axis=0), atol=1e-3)


@pytest.mark.parametrize(
    "setting",
    [
        ["train.zero=0"],
        ["train.zero=2", "train.offload=true"],
        ["train.zero=3"],
        ["action.interaction={blocks: PM, reach: 2, width: 16}"],
    ],
    ids=str,
)
def test_a_training_resumes(prepared, tmp_path, setting):
    """cuDNN's sums have no fixed order, so the weights are close and not equal."""

    def task():
        return action_task(prepared, *SGD, "action.dropout=0.5", *setting)

    halfway = weights(*task(), tmp_path / "resumed", until=4)
    resumed, whole = weights(*task(), tmp_path / "resumed"), weights(*task(), tmp_path / "whole")
    assert distance(resumed, whole) < 1e-4 < 1e-2 < distance(halfway, whole)


def test_a_batch_too_large_for_the_gpu_is_divided_to_fill_it(prepared, tmp_path):
    memory = Hardware.detect().usable_memory()
    batch = round(memory / 1e8)  # several times what fits
    task, settings = action_task(
        prepared, *FULL_SIZE, "train.steps=1", "train.batch_of=clips", f"train.batch={batch // 4}", recipe="finetune"
    )
    train(task, settings, 0, tmp_path, Recorder())
    assert 0.5 < torch.cuda.max_memory_allocated() / memory < 0.9


def test_a_compiled_backbone_learns_the_same_weights(prepared, tmp_path):
    def trained(compiled):
        shape = "train.batch_of=boxes", "train.batch=2", "action.scene=none"
        return weights(*action_task(prepared, *SGD, *shape, f"train.compile={compiled}"), tmp_path / str(compiled))

    start = action_task(prepared, "action.scene=none")[0].build_model().state_dict()
    compiled, eager = trained(True), trained(False)
    assert distance(compiled, eager) < 1e-4 < 1e-2 < distance(compiled, start)
