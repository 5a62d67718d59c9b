"""What a team does with the demo's model: compare it, promote it, and run it elsewhere."""

import base64
import json
import shutil
import socket
import sys

import pandas as pd
import pytest
import requests
from mlflow import MlflowClient
from painted import write_video
from servers import free_port, stop, wait_for

from actorlab.data.dataset import PreparedDataset
from actorlab.data.tables import BOX
from actorlab.evaluation.predictions import frame_map
from actorlab.tuning.trial_store import TrialStore

pytestmark = pytest.mark.slow

LOAD_ELSEWHERE = """
import actorlab, json
model = actorlab.load("models:/action/1")
model.predict("test-00.mkv").to_csv("direct.csv")
print(json.dumps(model.thresholds))
"""


@pytest.fixture
def team(demo, command, monkeypatch, tmp_path):
    """A copy of the demo, with an empty MLflow store outside it. `weak` is its sweep's briefly trained winner."""
    root = shutil.copytree(demo.root, tmp_path / "workspace", ignore=shutil.ignore_patterns("mlflow.db", "mlruns"))
    (tmp_path / "store").mkdir()
    monkeypatch.chdir(root)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/store/mlflow.db")
    ledger = TrialStore(next(root.glob("runs/sweep-*")))

    def team(*arguments, code=0):
        result = command(*arguments)
        assert result.code == code, result.out + result.err
        return json.loads(result.out) if "--json" in arguments else result.out + result.err

    team.root, team.weak, team.uri = root, ledger.folder / ledger.winner.name, f"sqlite:///{tmp_path}/store/mlflow.db"
    return team


def failures(outcome):
    return [check["name"] for check in outcome["checks"] if not check["passed"]]


def test_the_gate_from_a_first_model_to_a_rollback(team):
    assert "There is no models:/action@candidate" in team("promote", code=2)
    team("register", f"model={team.weak}")
    assert failures(team("promote", "--json", "promote.minimum=0.99", code=3)) == ["minimum"]
    assert "no earlier champion" in team("promote", "--rollback", code=2)
    assert team("promote", "--json")["champion"] == "1"

    team("register", "model=models/action")
    slow = team("promote", "--json", "promote.max_latency_ms=0.000001", code=3)
    assert (failures(slow), slow["champion"]) == (["latency"], "1")
    assert team("promote", "--json", "promote.max_latency_ms=1000000")["champion"] == "2"
    assert "the champion already" in team("promote")
    worse = team("promote", "--json", "--version", 1, code=3)
    assert (failures(worse), worse["champion"], worse["against"]) == (["gain", "classes"], "2", "2")

    client = MlflowClient(team.uri)
    tags = client.get_model_version("action", "1").tags
    assert (tags["actorlab.promotion"], json.loads(tags["actorlab.promotion.3"])["checks"]) == (
        "rejected",
        worse["checks"],
    )
    assert json.loads(tags["actorlab.promotion.2"])["decision"] == "promoted"
    assert "report/index.html" in [file.path for file in client.list_artifacts(worse["run"], "report")]

    assert team("promote", "--json", "--version", 1, "--force")["decision"] == "forced"
    assert [team("promote", "--json", "--rollback")["champion"] for _ in range(2)] == ["2", "1"]
    assert str(client.get_model_version_by_alias("action", "champion").version) == "1"
    team("promote", "--rollback", code=2)

    team("promote", "--version", 2)
    team("register", f"model={team.weak}", "evaluate.protocol=hie")
    client.delete_model_version("action", "2")
    assert "version 1 was one before it" in team("promote", code=2)
    assert team("promote", "--json", "--rollback")["champion"] == "1"


def test_a_model_that_validation_cannot_test_is_registered_with_plain_thresholds(team):
    card = team.weak / "model.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | {"classes": list("abcdefg")}))
    assert "no threshold is fitted" in team("register", f"model={team.weak}")


def test_changed_data_scores_the_champion_again_unless_it_was_trained_on_it(team):
    team("register", "model=models/action")
    first = team("promote", "--json")["checks"][0]["found"]
    team("register", f"model={team.weak}")
    fewer = team("promote", "--json", "data.validation=0.1", code=3)["checks"][0]["words"]
    assert (f"from {first:.4f}" in team("promote", code=3), f"from {first:.4f}" in fewer) == (True, False)
    assert "Cannot score models:/action/1 on these videos. The model was trained on" in team(
        "promote", "data.validation=0.4", code=2
    )


def test_compare(team, demo):
    printed = team("compare", team.weak, "models/action")
    figures = json.loads(next(team.root.glob("runs/compare-*/comparison.json")).read_text())
    (overall,) = figures["Overall"]
    assert (overall["b"], overall["b"] - overall["a"] > overall["margin"] > 0) == (demo.metrics["map"], True)
    assert {row["name"]: row["b"] for row in figures["By class"]} == demo.metrics["per_class"]
    assert all(words in printed for words in ("stargaze", "By box size", "By number of actors"))


def test_predict_agrees_with_evaluate(demo, command, monkeypatch, tmp_path):
    monkeypatch.chdir(demo.root)
    truth = PreparedDataset.load(demo.root / "prepared", demo.root).dataset.of_split("val")

    def mean_ap(*options):
        videos = [f"data/{path}" for path in truth.videos.path]
        out = tmp_path / str(len(options))
        assert (
            command(
                "predict",
                "models:/action@champion",
                *videos,
                "--out",
                out,
                "--keyframes",
                "data",
                "--no-cluster",
                *options,
            ).code
            == 0
        )
        rows = pd.read_csv(out / "predictions.csv")
        scores = rows.score.to_numpy().reshape(-1, len(truth.classes))
        return frame_map(truth, rows[:: len(truth.classes)][["video", "seconds", *BOX]], scores, "ava-uncapped").map

    assert mean_ap("--stored") == pytest.approx(demo.metrics["map"], abs=1e-6)
    assert mean_ap() == pytest.approx(demo.metrics["map"], abs=0.01)


def test_a_registered_model_is_loaded_and_served_with_its_workspace_deleted(
    team, demo, shell_in, monkeypatch, tmp_path
):
    team("register", "model=models/action")
    video = shutil.copy(team.root / "data/videos/test-00.mkv", tmp_path)
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(team.root)
    shell, port = shell_in(tmp_path, MLFLOW_TRACKING_URI=team.uri, ACTORLAB_MAX_MEGABYTES="1"), free_port()
    thresholds = json.loads(shell(sys.executable, "-c", LOAD_ELSEWHERE).splitlines()[-1])
    assert thresholds == pytest.approx(demo.metrics["thresholds"], abs=1e-4)

    def ask(content, **params):
        text = base64.b64encode(content).decode() if isinstance(content, bytes) else content
        body = {"dataframe_records": [{"video": text}], "params": params}
        return requests.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=300)

    server = shell.start("mlflow", "models", "serve", "-m", "models:/action/1", "--env-manager", "local", "-p", port)
    try:
        wait_for(f"http://127.0.0.1:{port}/ping", server)
        content = (tmp_path / "test-00.mkv").read_bytes()
        served = pd.DataFrame(ask(content).json()["predictions"])
        assert served.score.tolist() == pytest.approx(pd.read_csv(tmp_path / "direct.csv").score.tolist())
        assert set(pd.DataFrame(ask(content, output="segments").json()["predictions"]).action) <= set(served.action)

        years = write_video(tmp_path / "years.mkv", 3, millis=[0, 10**9, 2 * 10**9]).read_bytes()
        for request, message in [
            (bytes(1_000_001), "MAX_MEGABYTES"),
            (years, "MAX_KEYFRAMES"),
            (b"text", "Cannot read"),
        ]:
            answer = ask(request)
            assert (answer.status_code, message in answer.text) == (400, True), answer.text
        with socket.create_server(("127.0.0.1", 0)) as ours:
            address = f"http://127.0.0.1:{ours.getsockname()[1]}/test-00.mkv"
            playlists = [
                f"ffconcat version 1.0\nfile {video}\n",
                f"#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\n{address}\n",
            ]
            for request in (video, address, video.encode(), *map(str.encode, playlists)):
                assert ask(request).status_code == 400
            ours.setblocking(False)
            with pytest.raises(BlockingIOError):
                ours.accept()
    finally:
        stop(server)
