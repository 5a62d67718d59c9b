"""Every kind of work with loader processes, as a GPU or a CPU of 16 cores would do it."""

import multiprocessing
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from safetensors.torch import load_file
from tiny import Recorder, action_task, detector_task, distance, fit, on_cluster, with_bank

import actorlab
from actorlab.models.action.model import ActionModel
from actorlab.models.detection.sources import ground_truth_boxes
from actorlab.training.hardware import Hardware
from actorlab.training.loop import train
from actorlab.video.clips import FULL_FRAME, CropRequest, crop_clip
from actorlab.video.loaders import get_cropper
from actorlab.video.store import entry_files, open_stored

pytestmark = pytest.mark.usefixtures("process_group")

BRIEFLY = "steps=4", "warmup_steps=0", "validate_every=2", "validation_keyframes=8"
ACTION = tuple(f"train.{one}" for one in BRIEFLY)
RESNET_50 = "action.backbone.pretrained=false", "clip.flip_swaps=[[walk left, walk right]]", "train.batch=2"
KINDS = {
    "crops of clips": (),
    "crops of boxes": ("train.batch_of=boxes", "action.scene=transformer"),
    "whole frames": ("action.actor=roi", "clip.size=[32, 48]", "clip.test_flip=true"),
    "memory": ("action.interaction={blocks: PM, reach: 2, width: 16}",),
    "frozen": ("action.backbone.frozen_stages=all",),
    "bank": ("action.bank={block: attention, seconds: 3, width: 16}",),
}
# It has no `if __name__` guard. Its loader waits for ever to open a pipe, and another thread for a service.
STUCK_SCRIPT = """
import multiprocessing, pathlib, sys
from concurrent.futures import ThreadPoolExecutor
import numpy as np
from actorlab.runtime.retry import retry
from actorlab.video import clips, loaders, store
print("started", flush=True)
def read(entry):
    video = store.open_stored(pathlib.Path(entry))
    request = clips.CropRequest([np.empty((1, 8, 8, 3), "u1")], video, np.zeros(1), clips.FULL_FRAME[None], False)
    loaders.get_cropper(1)([request])
read(sys.argv[1])
threads = ThreadPoolExecutor()
threads.submit(read, sys.argv[2])
threads.submit(retry("S3", lambda error: True)(lambda: 1 / 0))
print(multiprocessing.active_children()[0].pid, flush=True)
sys.stdin.read()
"""


@pytest.fixture
def use_loaders(monkeypatch):
    """Makes every part of actorlab find hardware with this many."""
    find = Hardware.detect
    return lambda count: monkeypatch.setattr(Hardware, "detect", lambda *given: replace(find(*given), loaders=count))


def loaders():
    return [psutil.Process(child.pid) for child in multiprocessing.active_children()]


def whole_frames(entry, count=1):
    video = open_stored(entry)
    return [
        CropRequest([np.empty((2, 16, 24, 3), np.uint8)], video, np.array([n, 0.5]), FULL_FRAME[None], False)
        for n in range(count)
    ]


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * bool(n)) for n, kind in enumerate(KINDS)]
)
def test_loaders_change_no_weight_score_or_prediction(prepared, small_sample, tmp_path, use_loaders, kind):
    def results(count):
        use_loaders(count)
        folder, everyone = tmp_path / str(count), ground_truth_boxes(prepared.dataset)[::5]
        if kind == "bank":
            fit(*action_task(prepared, *ACTION, "action.scene=none"), folder / "first")
            model = with_bank(prepared, folder / "first/model", folder, *ACTION, *KINDS[kind])
        else:
            model = fit(*action_task(prepared, *ACTION, *KINDS[kind], root=folder), folder)
        scores = model.probabilities(everyone, prepared.entries, cache_dir=folder / "features")
        video, boxes = small_sample / "videos/test-00.mkv", prepared.dataset.boxes[:6]
        return model.network.state_dict(), scores, actorlab.load(folder / "model").predict(video, boxes=boxes)

    (weights, scores, predictions), alone = results(2), results(0)
    assert loaders()
    assert distance(weights, alone[0]) == 0
    np.testing.assert_array_equal(scores, alone[1])
    pd.testing.assert_frame_equal(predictions, alone[2])


def test_loaders_change_no_weight_of_a_detector(prepared, tmp_path):
    def weights(count):
        task = detector_task(prepared, *(f"detector.train.{one}" for one in (*BRIEFLY, f"loaders={count}")))
        return load_file(train(*task, 0, tmp_path / str(count), Recorder()) / "model.safetensors")

    assert distance(weights(2), weights(0)) == 0


@pytest.mark.slow
def test_a_full_size_resnet_50_trains_on_a_ray_worker_and_scores(prepared, tmp_path, use_loaders):
    steps = "train.steps=1", "train.validation_keyframes=1", "train.loaders=2"
    reports = Recorder()
    best = on_cluster(*action_task(prepared, *ACTION, *RESNET_50, *steps, recipe="finetune"), 0, tmp_path, reports)
    assert 0 < reports[1]["train/val_map"] <= 1
    use_loaders(2)
    scores = ActionModel.load(best).probabilities(ground_truth_boxes(prepared.dataset)[:1], prepared.entries)
    assert ((scores > 0) & (scores < 1)).all()


@pytest.mark.slow
def test_a_resnet_50_detector_trains(prepared, tmp_path):
    own = "steps=1", "batch=2", "validation_keyframes=1", "loaders=2"
    network = "detector.network={pretrained: false, proposals: 50, sampled_proposals: 32}"
    reports = Recorder()
    train(*detector_task(prepared, network, *(f"detector.train.{one}" for one in own)), 0, tmp_path, reports)
    assert np.isfinite(reports[1]["train/loss"]) and "train/val_ap" in reports[1]


def test_one_set_of_loaders_serves_a_training_and_its_validations_without_torch(prepared, tmp_path):
    task, settings = action_task(prepared, *ACTION, "train.loaders=2")
    validate, seen = task.validate, []
    task.validate = lambda *given: (validate(*given), seen.append(set(loaders())))[0]
    train(task, settings, 0, tmp_path, Recorder())
    assert seen[0] == seen[1] == set(loaders()) != set()
    assert not any("libtorch" in part.path for loader in loaders() for part in loader.memory_maps())


def test_a_loaders_error_is_raised_as_it_is_and_a_dead_loader_is_replaced(prepared, tmp_path):
    cropper, entry = get_cropper(1), prepared.entries["train-00"]
    shutil.copy(entry_files(entry)[1], tmp_path / "no-frames.index")
    with pytest.raises(FileNotFoundError, match=r"no-frames\.mp4"):
        cropper(whole_frames(tmp_path / "no-frames"))

    before = set(loaders())
    cropper = get_cropper.__wrapped__(1)  # a loader of this test's own, to kill
    cropper(whole_frames(entry))
    (loader,) = set(loaders()) - before
    loader.kill()
    with pytest.raises(RuntimeError, match=r"died while it was reading .*train-00\.mp4"):
        cropper(whole_frames(entry))
    cropper(cuts := whole_frames(entry, 3))
    for one in cuts:
        np.testing.assert_array_equal(one.crops, crop_clip(one.video, one.seconds, one.boxes, one.size, one.flip))


@pytest.mark.slow
@pytest.mark.parametrize("killed", [False, True])
def test_a_stuck_loader_ends_with_its_script_and_never_runs_it(prepared, tmp_path, killed):
    entry = prepared.entries["train-00"]
    shutil.copy(entry_files(entry)[1], tmp_path / "stuck.index")
    os.mkfifo(tmp_path / "stuck.mp4")
    (tmp_path / "script.py").write_text(STUCK_SCRIPT)
    command = sys.executable, tmp_path / "script.py", entry, tmp_path / "stuck"
    script = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    try:
        assert script.stdout.readline() == "started\n"
        loader = psutil.Process(int(script.stdout.readline()))
        assert loader in psutil.Process(script.pid).children(recursive=True)
        if killed:
            script.kill()
        assert script.communicate(timeout=120)[0] == ""  # the pipe closes when all of its processes have ended
    finally:
        script.kill()


def test_batches_come_in_order_and_few_are_read_ahead():
    keys = iter(range(100))
    batches = Hardware(torch.device("cpu"), False, loaders=2).prefetch(lambda key, cropper: key, keys, clips_per_key=2)
    assert [next(batches) for _ in range(10)] == list(range(10))
    assert next(keys) == 13
