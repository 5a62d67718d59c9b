"""The loop on real DeepSpeed: alone in this process, and on Ray Train's workers."""

import itertools
import os
import pickle
from fractions import Fraction

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tiny import Recorder, action_task, distance, on_cluster, save_random_image_model

from actorlab.core.errors import UserError
from actorlab.training.loop import train
from actorlab.training.sampling import Sampler

SHORT = ("train.steps=10", "train.warmup_steps=0", "train.log_every=1", "train.batch=5")
MEMORY = "action.interaction={blocks: PMPM, reach: 2, width: 16}"
SGD = (*SHORT, "train.optimizer=sgd", "train.lr=0.2", "train.max_grad_norm=0")


pytestmark = pytest.mark.usefixtures("process_group")


@pytest.fixture
def trained(prepared, tmp_path_factory):
    def trained(*overrides, runner=train, folder=None, reporter=None):
        task, settings = action_task(prepared, *overrides)
        reporter = Recorder() if reporter is None else reporter
        best = runner(task, settings, 0, folder or tmp_path_factory.mktemp("training"), reporter)
        return load_file(best / "model.safetensors"), reporter

    return trained


@pytest.mark.parametrize("unit", ["clips", "boxes"])
def test_accumulation_is_plain_sgd_on_the_mean_over_boxes(prepared, trained, unit):
    overrides = (*SGD, f"train.batch_of={unit}", "train.schedule=steps", "train.weight_decay=0", "train.micro_batch=2")
    task, _ = action_task(prepared, *overrides)
    torch.manual_seed(0)
    model = task.build_model()
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), 0.2, momentum=0.9, nesterov=True)
    for step in range(10):
        batch = task.load(Sampler(task.pool, 5, 5, 1, 0).global_batch(step), [0, step])
        optimizer.zero_grad()
        (task.summed_loss(model, batch) / len(batch.actions)).backward()
        optimizer.step()
    weights, _ = trained(*overrides)
    # They agree to 1e-7 until rounding tips some ReLU the other way, which adds about 1e-5.
    assert distance(weights, model.state_dict()) < 1e-4 < 0.1 < distance(weights, start)


@pytest.mark.parametrize("setting", ["train.zero=0", "train.zero=2", "train.zero=3", MEMORY])
@pytest.mark.slow
def test_an_interrupted_training_ends_with_the_same_weights(trained, tmp_path, setting):
    class Interrupting(Recorder):
        def report(self, step, metrics):
            if step == 6:
                raise KeyboardInterrupt

    overrides = (*SHORT, "train.checkpoint_every=4", "action.dropout=0.5", setting)
    with pytest.raises(KeyboardInterrupt):
        trained(*overrides, folder=tmp_path, reporter=Interrupting())
    resumed, reports = trained(*overrides, folder=tmp_path)
    assert min(reports) == 5
    assert distance(resumed, trained(*overrides)[0]) == 0


def test_pausing_changes_nothing(prepared, trained, tmp_path):
    task, settings = action_task(prepared, *SHORT, MEMORY)
    weights = [
        load_file(train(task, settings, 0, tmp_path, Recorder(), until) / "model.safetensors") for until in (3, 3, 10)
    ]
    assert distance(*weights[:2]) == 0 == distance(weights[2], trained(*SHORT, MEMORY)[0]) < distance(*weights[1:])


@pytest.mark.parametrize(("zero", "file", "variable"), [(0, "*model_states.pt", None), (2, "*optim_states.pt", "0")])
def test_a_checkpoint_is_not_loaded_by_unrestricted_pickle(prepared, tmp_path, monkeypatch, zero, file, variable):
    monkeypatch.delenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", raising=False)
    if variable:
        monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", variable)
    task, settings = action_task(prepared, *SHORT, f"train.zero={zero}")
    for until in (1, 2):  # the second call resumes from an untouched checkpoint
        train(task, settings, 0, tmp_path, Recorder(), until)
    (path,) = tmp_path.rglob(file)
    torch.save(torch.load(path, weights_only=False) | {"unexpected": Fraction(1, 3)}, path)
    with pytest.raises(pickle.UnpicklingError, match="Fraction"):
        train(task, settings, 0, tmp_path, Recorder())
    assert os.environ.get("TORCH_FORCE_WEIGHTS_ONLY_LOAD") == variable


def test_the_best_weights_are_kept(prepared, tmp_path):
    task, settings = action_task(prepared, *SHORT, "train.validate_every=3", "train.checkpoint_every=2")
    scores = iter([0.2, 0.9, 0.5, 0.4])
    task.validate = lambda model, hardware: next(scores)
    assert train(task, settings, 0, tmp_path, Recorder()) == tmp_path / "model-6"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["latest.json", "model-6", "state-8"]


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
@pytest.mark.slow
def test_bf16_computes_in_bf16_and_keeps_fp32_weights(trained, zero):
    weights, _ = trained(*SGD, "train.steps=2", "train.precision=bf16", f"train.zero={zero}")
    assert {tensor.dtype for tensor in weights.values()} == {torch.float32}
    assert 1e-6 < distance(weights, trained(*SGD, "train.steps=2")[0]) < 1e-3


def test_reports(trained):
    _, reports = trained(*SHORT, "train.log_every=4", "train.validate_every=5")
    assert list(reports) == [4, 5, 8, 10]
    assert [step for step in reports if "train/val_map" in reports[step]] == [5, 10]
    assert all(np.isfinite(list(metrics.values())).all() for metrics in reports.values())
    assert reports[10]["train/loss"] < reports[4]["train/loss"]


@pytest.mark.parametrize("runner", [train, pytest.param(on_cluster, marks=pytest.mark.slow)])
def test_a_loss_that_blows_up_stops_training(trained, runner):
    with pytest.raises(UserError, match=r"^The loss stopped being finite at step"):
        trained(*SGD, "train.lr=1e12", runner=runner)


@pytest.mark.slow
def test_more_workers_than_the_cluster_has(trained):
    with pytest.raises(UserError, match=r"`workers` is 9999"):
        trained("train.workers=9999", runner=on_cluster)


@pytest.mark.parametrize("unit", ["clips", "boxes"])
def test_a_loss_that_is_not_finite_names_its_step_and_keyframes(prepared, tmp_path, unit):
    task, settings = action_task(
        prepared, *SHORT, "train.log_every=10", "train.micro_batch=2", f"train.batch_of={unit}"
    )
    sound, passes = task.summed_loss, itertools.count()
    task.summed_loss = lambda *batch: sound(*batch) * (np.nan if next(passes) == 3 * 3 + 1 else 1)
    with pytest.raises(UserError, match="at step 4, on train-0") as error:
        train(task, settings, 0, tmp_path, Recorder())
    named = "; ".join(dict.fromkeys(task.describe(Sampler(task.pool, 5, 2, 1, 0).local_batch(3, 0, 1))))
    assert f"on {named}." in str(error.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    "backbone",
    [
        "kind: i3d, pretrained: false, non_local: true",
        "kind: frames, pretrained: false, name: test_vit",
        "kind: videomae, name: HUB",
    ],
)
def test_zero_3_with_offload_trains_the_large_backbones(trained, tmp_path, backbone):
    save_random_image_model(tmp_path, "videomae")
    overrides = (
        f"action.backbone={{checkpointing: true, {backbone.replace('HUB', str(tmp_path))}}}",
        *(*SGD, "train.steps=2", "train.batch=1", "train.lr=1e-3", "train.validation_keyframes=1"),
    )
    assert distance(trained(*overrides)[0], trained(*overrides, "train.zero=3", "train.offload=true")[0]) < 1e-5
