"""Two real DeepSpeed workers beside one. One pair of processes runs every training, as starting them takes longest."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from painted import write_video
from safetensors.torch import load_file
from tiny import Recorder, action_task, detector_task, distance, joined_backbone

from actorlab.core.errors import UserError
from actorlab.training.loop import train
from actorlab.video.media import Media
from actorlab.video.store import StoreSettings, ingest

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("process_group")]

SGD = "steps=10", "warmup_steps=0", "batch=5", "optimizer=sgd", "lr=0.2", "max_grad_norm=0", "checkpoint_every=4"
MEMORY = "action.interaction={blocks: PMPM, reach: 2, width: 16}"
# Five clips do not divide between two workers, and with a micro-batch of one, one worker idles.
ENGINES = {
    "zero-0": ("train.zero=0", "train.micro_batch=6"),
    "zero-1": ("train.zero=1", "train.micro_batch=2"),
    "zero-2": ("train.zero=2", "train.micro_batch=1"),
    "zero-2-offload": ("train.zero=2", "train.offload=true"),
    "zero-3": ("train.zero=3", "train.micro_batch=2"),
    "zero-3-offload": ("train.zero=3", "train.offload=true"),
}
MODELS = {
    "roi": (
        "action.actor=roi",
        "train.micro_batch=1",
        "action.backbone.frozen_stages=1",
        "action.backbone.checkpointing=true",
        "train.lr=0.02",
    ),
    # With a rate of nearly 0, the features that are remembered do not depend on each worker's dropout.
    "memory": (MEMORY, "train.lr=1e-12", "train.steps=5"),
}


LORA = "action.backbone.lora_rank=2", "action.zero_shot=true", "action.temporal=attention", "train.steps=3"


def lora_task(prepared, backbone, zero):
    own = backbone, *LORA, "train.lr=0.02", f"train.zero={zero}"
    return action_task(prepared, *(f"train.{one}" for one in SGD), *own)


def task_of(prepared, name, zero=3):
    if name == "detector":
        return detector_task(
            prepared, *(f"detector.train.{one}" for one in (*SGD, "lr=0.01", "steps=3", f"zero={zero}"))
        )
    own = (*MODELS[name], f"train.zero={zero}") if name in MODELS else ENGINES[name]
    return action_task(prepared, *(f"train.{one}" for one in SGD), *own)


def work(rank, prepared, backbone, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (folder / "group").as_uri(), rank=rank, world_size=2)
    for name in (*ENGINES, *MODELS, "detector"):
        train(*task_of(prepared, name), 0, folder / name, Recorder())
    train(*lora_task(prepared, backbone, zero=3), 0, folder / "lora", Recorder())
    train(*task_of(prepared, "detector", zero=0), 0, folder / "detector-0", Recorder())
    for name in ENGINES:
        for until in (3, None):
            train(*task_of(prepared, name), 0, folder / f"{name}-resumed", Recorder(), until)


@pytest.fixture(scope="module")
def mixed(prepared, tmp_path_factory):
    """One training video has another shape, which a RoI model cannot stack with the others."""
    folder = tmp_path_factory.mktemp("mixed")
    write_video(folder / "tall.mp4", 200, size=(64, 96))
    ingest(Media(folder / "tall.mp4"), folder / "tall", StoreSettings())
    return replace(prepared, entries=prepared.entries | {next(iter(prepared.entries)): folder / "tall"})


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    """Saved here, as in a process group transformers saves on the first worker alone."""
    return joined_backbone(tmp_path_factory.mktemp("towers"))


@pytest.fixture(scope="module")
def two(mixed, backbone, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    torch.multiprocessing.spawn(work, (mixed, backbone, folder), nprocs=2)
    return folder


def weights(folder):
    (path,) = folder.glob("model-*/model.safetensors")
    return load_file(path)


@pytest.fixture(scope="module")
def one(mixed, tmp_path_factory):
    task, settings = task_of(mixed, "zero-0")
    assert len(np.unique(task.pool.loss_terms)) > 1
    trained = weights(train(task, settings, 0, tmp_path_factory.mktemp("one"), Recorder()).parent)
    assert distance(trained, task.build_model().state_dict()) > 0.1
    return trained


@pytest.mark.parametrize("name", ENGINES)
def test_two_workers_match_one_and_resume_exactly(one, two, name):
    assert distance(one, weights(two / name)) < 1e-5
    assert distance(weights(two / name), weights(two / f"{name}-resumed")) == 0


def test_zero_3_trains_on_frames_of_several_shapes(mixed, two, tmp_path):
    train(*task_of(mixed, "roi", zero=0), 0, tmp_path, Recorder())
    assert distance(weights(tmp_path), weights(two / "roi")) < 1e-5


def test_zero_3_trains_adapters_and_saves_them_merged(mixed, backbone, two, tmp_path):
    task, settings = lora_task(mixed, backbone, zero=0)
    train(task, settings, 0, tmp_path, Recorder())
    task.save(task.build_model(), tmp_path / "start/model-0")
    start, alone, together = (
        {name: one for name, one in weights(at).items() if name.startswith("encoder")}
        for at in (tmp_path / "start", tmp_path, two / "lora")
    )
    assert distance(alone, together) < 1e-5 < 1e-3 < distance(start, together)


def test_zero_3_trains_a_detector(mixed, two):
    """Rounding can tip a ReLU the other way, which adds about 1e-5."""
    start, trained = task_of(mixed, "detector")[0].build_model().state_dict(), weights(two / "detector")
    assert distance(weights(two / "detector-0"), trained) < 1e-4 < 1e-2 < distance(start, trained)


def test_two_workers_fill_one_memory(mixed, two, tmp_path):
    train(*task_of(mixed, "memory", zero=0), 0, tmp_path, Recorder())
    alone, together = (load_file(at / "state-4/worker-0/engine/task.safetensors") for at in (tmp_path, two / "memory"))
    assert (alone["losses"] > 0).float().mean() > 0.7
    assert distance(alone, together) < 2e-3


def test_only_zero_0_goes_on_with_another_number_of_workers(mixed, one, two):
    reports = Recorder()
    train(*task_of(mixed, "zero-0"), 0, two / "zero-0-resumed", reports)
    assert list(reports) == [10]
    assert distance(one, weights(two / "zero-0-resumed")) < 1e-5
    with pytest.raises(UserError, match="each of 2 workers its own part"):
        train(*task_of(mixed, "zero-2"), 0, two / "zero-2-resumed", Recorder())
