"""`actorlab sweep`, on real Ray Tune."""

import json
import signal
import time
from contextlib import suppress

import psutil
import pytest

from actorlab.tuning.trial_store import TrialStore

pytestmark = pytest.mark.slow

# A crop of 33 is not a valid setting, so two of the eight trials fail.
SWEEP = "sweep={space: {clip.size: [16, 24, 32, 33], train.lr: [0.003, 0.0001]}, first_look: 0.5, reduction: 2}"


def ledger_of(shell):
    ledgers = sorted(shell.root.glob("runs/sweep-*/trials.json"), key=lambda path: path.stat().st_mtime)
    return TrialStore(ledgers[-1].parent if ledgers else shell.root)


@pytest.fixture(scope="module")
def shell(new_workspace):
    """A sweep that is interrupted, and run again."""
    shell = new_workspace()
    shell.edit("params.yaml", "  size: 32\n", "  size: 32  # small\n  test_size: 48\n")
    shell.edit("params.yaml", "warmup_steps: 50", "warmup_steps: 2")
    shell.params = (shell.root / "params.yaml").read_text()
    with shell.cold.start("actorlab", "sweep", SWEEP) as process:
        while sum(trial.has_result for trial in ledger_of(shell).trials.values()) < 2:
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.05)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        process.communicate()
    shell.interrupted, shell.before = process.returncode, ledger_of(shell).trials
    shell.survivors = psutil.wait_procs(family, timeout=30)[1]
    for survivor in shell.survivors:
        with suppress(psutil.Error):
            survivor.kill()
    shell.printed = shell("actorlab", "sweep", SWEEP, "--apply")
    shell.ledger = ledger_of(shell)
    return shell


def test_it_goes_on_after_a_break_and_after_failed_trials(shell):
    assert (shell.interrupted, shell.survivors, len(shell.before) < 8) == (130, [], True)
    trials = shell.ledger.trials
    assert all(trials[number].readings[: len(one.readings)] == one.readings for number, one in shell.before.items())
    failed = [trial for trial in trials.values() if trial.status == "failed"]
    assert [(trial.point["clip.size"], "multiple of 2" in trial.error) for trial in failed] == [(33, True)] * 2
    steps = {(trial.status, trial.latest.step) for trial in trials.values() if trial.has_result}
    assert (len(trials), steps) == (8, {("stopped", 10), ("finished", 20)})
    assert "Traceback" not in shell.printed


def test_mlflow_has_one_parent_with_a_child_for_each_trial(shell):
    runs = {run.data.tags.get("actorlab.member"): run for run in shell.runs("sweep")}
    parent, winner = runs.pop(None), shell.ledger.winner
    assert (len(shell.runs("sweep")), parent.info.status) == (9, "FINISHED")
    assert parent.data.metrics["val/map"] == winner.latest.score
    for trial in shell.ledger.trials.values():
        run = runs[trial.name]
        assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert (run.data.params["train.lr"], run.data.tags["actorlab.trial"]) == (
            str(trial.point["train.lr"]),
            trial.status,
        )
        assert run.info.status == ("FINISHED" if trial.has_result else "FAILED")
        if trial.number in shell.before and shell.before[trial.number].has_result:  # so no step was trained again
            points = shell.mlflow.get_metric_history(run.info.run_id, "train/loss")
            assert sorted(point.step for point in points) == list(range(10, trial.latest.step + 1, 10))
    logged = {file.path for file in shell.mlflow.list_artifacts(parent.info.run_id, "report")}
    assert logged == {"report/index.html", "report/heat-map.png", "report/cost.png"}


def test_larger_crops_cost_more(shell):
    costs = {one.point["clip.size"]: one.latest.gflops for one in shell.ledger.trials.values() if one.has_result}
    assert 0 < costs[16] < costs[24] < costs[32]


def test_the_winner_is_applied_and_evaluate_agrees_with_its_score(shell, command, monkeypatch):
    winner = shell.ledger.winner
    size, rate = winner.point.values()
    expected = shell.params.replace(
        "size: 32  # small\n  test_size: 48", f"size: {size}  # small\n  test_size: {size * 3 // 2}"
    )
    assert (shell.root / "params.yaml").read_text() == expected.replace("lr: 0.003\n  max_", f"lr: {rate}\n  max_")
    monkeypatch.chdir(shell.root)
    page = command("evaluate", f"model={shell.ledger.folder / winner.name}").out.rpartition(": ")[2].strip()
    metrics = json.loads((shell.root / page).with_name("metrics.json").read_text())
    assert metrics["map"] == pytest.approx(winner.latest.score, abs=1e-6)


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("{clip.sise: [16, 32]}", "Did you mean clip.size?"),
        ("{data.validation: [0.2, 0.3]}", "would not measure the same thing"),
        ("{train.log_every: [1, 2]}", "make no difference"),
        ("{train.clips_per_class: [0, 1]}", "train.clips_per_class: Input should be greater"),
        ("{detector.train.lr: [0.1, 0.2]}", "sweep.member must be one of"),
    ],
)
def test_a_mistake_is_refused_before_any_trial(shell, command, monkeypatch, space, message):
    monkeypatch.chdir(shell.root)
    result = command("sweep", f"sweep.space={space}")
    assert (result.code, message in result.err) == (2, True), result.err


def test_a_learning_curve_finishes_every_trial_and_applies_neither_clips_nor_seed(new_workspace):
    shell = new_workspace()
    shell.edit("params.yaml", "  size: 32\n", "  size: 24\n")
    params = (shell.root / "params.yaml").read_text()
    space = "sweep.space={train.clips_per_class: [1, null], seed: [1], clip.size: [16]}"
    schedule = "train.steps=400", "train.epochs=5", "train.batch=1", "action.backbone.frozen_stages=all"
    printed = shell("actorlab", "sweep", space, *schedule, "--apply")
    store = ledger_of(shell)
    steps = {one.point["train.clips_per_class"]: [rung.step for rung in one.readings] for one in store.trials.values()}
    assert steps == {1: [100], None: [120]}, printed  # five epochs of 24 keyframes, or the minimum
    assert (shell.root / "params.yaml").read_text() == params.replace("  size: 24\n", "  size: 16\n")
    assert (store.folder / "report/learning-curve.png").exists()
    assert "Clips a class: all" in printed


def test_optuna_sweeps_a_detector_on_two_workers(new_workspace):
    shell = new_workspace()
    space = "{detector.train.lr: {low: 0.001, high: 0.01, log: true}}"
    settings = "detector.members={near: {}}", "detector.train={steps: 6, batch: 2, workers: 2, precision: fp32}"
    shell("actorlab", "sweep", f"sweep={{space: {space}, search: optuna, trials: 1, first_look: 1}}", *settings)
    ledger = ledger_of(shell)
    assert 0.001 <= ledger.winner.point["detector.train.lr"] <= 0.01
    assert (ledger.folder / ledger.winner.name / "detector.json").exists()
    run = next(run for run in shell.runs("sweep") if run.data.params.get("detector.members.near.train.workers") == "2")
    assert {"val/detector/ap", "train/loss"} <= run.data.metrics.keys()
