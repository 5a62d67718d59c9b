import pytest

from actorlab.runtime.mlflow.store import connected
from actorlab.runtime.mlflow.sweep_runs import SweepRuns
from actorlab.runtime.mlflow.tracking import TrackedRun
from actorlab.tuning.trial_store import Trial, TrialStore


@pytest.mark.slow
def test_a_run_that_a_break_left_half_made_gets_the_rest_of_its_settings_and_its_status(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.chdir(tmp_path)
    trial = Trial(number=0, point={"clip.size": 16, "train.lr": 0.1}, status="running")
    with connected(tmp_path) as client:
        parent = TrackedRun(client, client.create_run("0").info.run_id)
        parent.start_child(trial.name, {"clip.size": 16})
        SweepRuns(parent, "val/map", lambda point: point).on_trial_update(trial)
        assert [run.data.params for run in parent.children()] == [{"clip.size": "16", "train.lr": "0.1"}]

        ledger = TrialStore(tmp_path)
        ledger.record(trial, status="failed", error="It diverged.")  # and a break comes before MLflow hears of it
        with SweepRuns(parent, "val/map", lambda point: point).following(ledger):
            assert [run.info.status for run in parent.children()] == ["FAILED"]
