"""Finding a micro-batch that fits, and recovering when it does not."""

import gc
import weakref

import pytest
import ray
from safetensors.torch import load_file
from tiny import Recorder, action_task, detector_task, distance, hungry_backbone, on_cluster

from actorlab.core.errors import UserError
from actorlab.runtime.ray.resources import Resources
from actorlab.runtime.ray.training import TrainingJob, train_with_restarts
from actorlab.training.hardware import Hardware
from actorlab.training.loop import train
from actorlab.training.micro_batch import USABLE_MEMORY, activation_bytes, choose_micro_batch
from actorlab.training.settings import TrainSettings

pytestmark = pytest.mark.usefixtures("process_group")

SGD = "train.steps=3", "train.warmup_steps=0", "train.optimizer=sgd", "train.lr=0.05", "train.validation_keyframes=1"
OWN = "action.backbone={kind: custom, name: 'nets:Own'}"
EVERY_DROPOUT = "action.dropout=0.5", "action.scene=transformer", "action.interaction={blocks: PMP, reach: 1, width: 8}"


def weights(folder):
    return load_file(folder / "model.safetensors")


@pytest.fixture
def with_memory(monkeypatch):
    def with_memory(usable):
        monkeypatch.setattr(Hardware, "usable_memory", lambda self: usable / USABLE_MEMORY["cpu"])
        return Hardware.detect("fp32")

    return with_memory


@pytest.mark.parametrize("kind", ["action", "detector"])
def test_it_is_the_largest_that_fits(prepared, with_memory, kind):
    if kind == "action":
        task, settings = action_task(prepared, "train.batch=12", "clip.size=[32, 128]")
    else:
        task, settings = detector_task(prepared, "detector.train.batch=12")
    one = activation_bytes(task, task.build_model(), Hardware.detect("fp32"))
    state = 5 * sum(parameter.nbytes for parameter in task.build_model().parameters())
    sizes = [choose_micro_batch(task, settings, with_memory(state + one * room)) for room in (0.1, 3.5, 5.5, 6.5, 99)]
    assert sizes == [1, 3, 4, 6, 12]  # five at a time would need three passes, as four do

    samples = task.pool.loss_terms.argsort()[-6:]
    six = max((task.load(samples, [0, step]) for step in range(8)), key=pixels_of)
    task.largest_sample = lambda: six
    assert 3 * one < activation_bytes(task, task.build_model(), Hardware.detect("fp32")) <= 6 * one


def pixels_of(batch):
    return (batch.pictures if hasattr(batch, "pictures") else batch.inputs.inputs.clips).numel()


def test_a_setting_is_kept_and_each_failure_halves_it(prepared):
    task, settings = action_task(prepared, "train.batch=12", "train.micro_batch=6")
    assert [choose_micro_batch(task, settings, Hardware.detect(), halvings) for halvings in range(4)] == [6, 3, 2, 1]
    with pytest.raises(UserError, match="even with one sample"):
        choose_micro_batch(task, settings, Hardware.detect(), halvings=4)
    assert choose_micro_batch(*action_task(prepared, "train.zero=3", "action.actor=roi"), Hardware.detect()) == 1


@pytest.mark.parametrize("model", [EVERY_DROPOUT, ("action.dropout=0.5", "train.batch_of=boxes", "train.batch=30")])
def test_the_micro_batch_changes_no_weight_even_with_dropout(prepared, tmp_path, model):
    def trained(micro_batch):
        task, settings = action_task(prepared, *SGD, *model, f"train.micro_batch={micro_batch}")
        return weights(train(task, settings, 0, tmp_path / str(micro_batch), Recorder()))

    found, start = trained("null"), action_task(prepared, *model)[0].build_model().state_dict()
    assert distance(found, trained(2)) < 1e-5 < 1e-2 < distance(found, start)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
def test_a_training_that_runs_out_of_memory_goes_on_to_the_same_weights(prepared, tmp_path, workers):
    (tmp_path / "nets.py").write_text(hungry_backbone(most_clips=3))
    own = *SGD, OWN, "action.dropout=0.5", "action.scene=none", "train.batch_of=boxes", f"train.batch={4 * workers}"
    task, settings = action_task(prepared, *own, f"train.workers={workers}", root=tmp_path)
    reports = Recorder()
    recovered = weights(on_cluster(task, settings, 0, tmp_path / "recovered", reports))
    assert reports[0]["train/restarts"] == 1
    fitting = settings.model_copy(update={"micro_batch": 1})
    assert distance(recovered, weights(train(task, fitting, 0, tmp_path / "fitting", Recorder()))) < 1e-5


def test_workers_that_are_killed_for_memory_at_any_size_are_not_restarted_for_ever(tmp_path):
    def killed(job):
        halvings.append(job.halvings)
        raise ray.exceptions.OutOfMemoryError("Ray's monitor killed it.")

    halvings, settings = [], TrainSettings(batch=6)
    with pytest.raises(UserError, match="even with one sample"):
        train_with_restarts(TrainingJob(None, settings, 0, tmp_path, Resources(1, False, 1), True, Recorder()), killed)
    assert halvings == [0, 1, 2, 3]


@pytest.mark.parametrize("zero", [0, 2, 3])
def test_a_finished_training_frees_its_model(prepared, tmp_path, zero):
    task, settings = action_task(prepared, *SGD, "train.steps=1", f"train.zero={zero}")
    build, models = task.build_model, weakref.WeakSet()
    task.build_model = lambda: (model := build(), models.add(model))[0]
    train(task, settings, 0, tmp_path, Recorder())
    gc.collect()
    assert list(models) == []


def test_a_sample_that_does_not_fit_is_refused(prepared, tmp_path):
    (tmp_path / "nets.py").write_text(hungry_backbone(most_clips=1))
    with pytest.raises(UserError, match="even with one sample"):
        train(*action_task(prepared, OWN, root=tmp_path), 0, tmp_path / "checkpoints", Recorder())
