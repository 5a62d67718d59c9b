"""A workspace that is moved or copied, used by two commands at once, or given someone else's model."""

import json
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import mlflow
import pandas as pd
import pytest
from tiny import own_backbone, save_random_action_model, save_random_detector

import actorlab
from actorlab.data.tables import BOX, KEYFRAME
from actorlab.models.action.backbones.base import BackboneSpec
from actorlab.runtime.mlflow.store import connected
from actorlab.runtime.mlflow.tracking import tracked
from actorlab.runtime.workspace import Workspace

pytestmark = pytest.mark.slow

VIDEO = "data/videos/test-00.mkv"
RULE = "rescore: {company: [{together: keep company, alone: stand, strength: 1}]}"


@pytest.fixture(scope="module")
def unregistered(new_workspace, prepared):
    """A workspace with a detector, a rescoring rule, and an untrained model in models/action."""
    shell = new_workspace()
    save_random_detector(shell.root / "detr")
    # The untrained detector finds nobody, so the true boxes are fused with its own, to fit thresholds on.
    boxes = prepared.dataset.boxes.assign(action="", score=1)[[*KEYFRAME, *BOX, "action", "score"]]
    boxes.to_csv(shell.root / "boxes.csv", header=False, index=False)
    members = "members: {detr: {model: detr}, labels: {file: boxes.csv}}"
    shell.edit("params.yaml", "boxes: truth", f"boxes: detector\n  {members}\n  threshold: 0.1")
    shell.edit("params.yaml", "rescore: {}", RULE)
    save_random_action_model(prepared, shell.root / "models/action", training_videos=())
    return shell


@pytest.fixture(scope="module")
def registered(unregistered, tmp_path_factory):
    """A copy of it, in which two commands have registered the model at once."""
    shell = unregistered.copy(tmp_path_factory.mktemp("registered"))
    for process in [shell.start("actorlab", "register", "model=models/action") for _ in range(2)]:
        output, _ = process.communicate()
        assert "Version 1 of action" in output, output
    return shell


def artefact_folders(root):
    """Of every run and version, after any move has been followed."""
    with connected(root) as client:
        runs = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
        uris = [client.get_model_version_download_uri(one.name, one.version) for one in client.search_model_versions()]
    return [Path.from_uri(uri) for uri in (*uris, *(run.info.artifact_uri for run in runs))]


def test_two_registers_at_once_make_one_version(registered):
    assert (len(registered.mlflow.search_model_versions()), len(registered.runs("register"))) == (1, 1)


def test_a_copy_keeps_its_models_when_it_is_moved_and_the_original_is_gone(registered, command, monkeypatch, tmp_path):
    original = registered.copy(tmp_path / "original")
    before = [folder.relative_to(original.root) for folder in artefact_folders(original.root)]
    files = set(original.root.rglob("*"))
    monkeypatch.chdir(original.copy(tmp_path / "copy").root)
    assert "Version 2" in command("register", "model=models/action", "evaluate.protocol=hie").out
    assert set(original.root.rglob("*")) == files

    shutil.rmtree(original.root)
    monkeypatch.chdir(moved := (tmp_path / "copy").rename(tmp_path / "déjà 100% #2"))
    assert actorlab.load("models:/action/1").classes == actorlab.load("models:/action/2").classes
    after = [folder.relative_to(moved) for folder in artefact_folders(moved)]
    assert set(before) < set(after)
    assert list(tmp_path.iterdir()) == [moved]


def test_a_copy_takes_in_what_version_0_1_wrote_to_the_original(registered, tmp_path):
    """That version used MLflow's client on the copy with no regard to the move. `mlflow run` still does."""
    original = registered.copy(tmp_path / "original")
    artefact_folders(original.root)
    client = original.copy(tmp_path / "copy").mlflow
    elsewhere = client.create_experiment("mine", (tmp_path / "archive").as_uri())
    runs = [client.create_run(number).info.run_id for number in ("0", "1", elsewhere)]
    for run in runs:
        client.log_text(run, "kept", "note.txt")
    assert len(list(original.root.rglob("note.txt"))) == 2

    artefact_folders(tmp_path / "copy")
    shutil.rmtree(original.root)
    notes = [Path.from_uri(client.get_run(run).info.artifact_uri) / "note.txt" for run in runs]
    assert [(note.relative_to(tmp_path).parts[0], note.read_text()) for note in notes] == [
        ("copy", "kept"),
        ("copy", "kept"),
        ("archive", "kept"),
    ]


def test_a_version_loads_from_a_read_only_mount(registered, monkeypatch, tmp_path):
    original = registered.copy(tmp_path / "original")
    artefact_folders(original.root)
    monkeypatch.chdir(root := original.root.rename(tmp_path / "mounted"))
    database, access = (root / "mlflow.db").read_bytes(), os.access
    # File modes would not stop root, and a real mount needs privileges.
    monkeypatch.setattr(os, "access", lambda path, mode, **options: path != root and access(path, mode, **options))
    assert actorlab.load("models:/action@candidate").bundle.ensemble
    assert ((root / "mlflow.db").read_bytes(), mlflow.is_tracking_uri_set()) == (database, False)


def test_a_training_folder_gives_what_its_registered_version_gives(
    unregistered, registered, command, monkeypatch, tmp_path
):
    monkeypatch.chdir(registered.root)
    for name, model in {"version": "models:/action@candidate", "folder": "models/action"}.items():
        assert command("predict", model, VIDEO, "--out", tmp_path / name).code == 0
    for table in ("predictions.csv", "segments.csv"):
        assert (tmp_path / "folder" / table).read_text() == (tmp_path / "version" / table).read_text()
    version = actorlab.load("models:/action@candidate")
    assert set(version.thresholds.values()) != {0.5}

    monkeypatch.chdir(tmp_path)  # the folder's workspace counts, and not the current one
    folder = actorlab.load(unregistered.copy(tmp_path / "unregistered").root / "models/action")
    assert (folder.thresholds, bool(folder.bundle.rescorer)) == (pytest.approx(version.thresholds), True)
    pd.testing.assert_frame_equal(*(model.predict(registered.root / VIDEO) for model in (folder, version)))

    (tmp_path / "unregistered/boxes.csv").unlink()
    with pytest.raises(ValueError, match="cannot be given its workspace's detector"):
        actorlab.load(tmp_path / "unregistered/models/action")


@pytest.mark.parametrize("stage", [".", "first-stage"])
def test_no_command_runs_the_code_in_a_folder_unless_it_is_trusted(stage, registered, command, monkeypatch, tmp_path):
    monkeypatch.chdir(registered.root)
    theirs, mark = shutil.copytree("models/action", tmp_path / "theirs"), tmp_path / "ran"
    shutil.copytree("models/action", theirs / stage, dirs_exist_ok=True)
    card = json.loads((theirs / "model.json").read_text())
    card["action"]["backbone"] = {"kind": "custom", "name": "nets:Own"}
    card["blueprint"]["code"] = {"nets.py": f"open({str(mark)!r}, 'w').close()" + own_backbone("maps")}
    (theirs / stage / "model.json").write_text(json.dumps(card))
    for arguments in (
        ["evaluate", f"model={theirs}"],
        ["register", f"model={theirs}"],
        ["compare", theirs, "models/action"],
        ["export", theirs, "--out", tmp_path / "out"],
        ["import-weights", VIDEO, "--labels", "params.yaml", "--out", tmp_path / "out", "--bank-model", theirs],
        ["predict", theirs, VIDEO, "--out", tmp_path / "out"],
    ):
        result = command(*arguments)
        assert (result.code, "--trust-code" in result.err, mark.exists()) == (2, True, False), arguments


def test_evaluate_runs_the_code_in_a_trusted_folder(registered, prepared, command, monkeypatch, tmp_path):
    monkeypatch.chdir(registered.copy(tmp_path / "workspace").root)
    blueprint = BackboneSpec(code={"nets.py": own_backbone("maps")})
    custom = "action.backbone={kind: custom, name: 'nets:Own'}"
    theirs = save_random_action_model(prepared, tmp_path / "theirs", custom, blueprint=blueprint, training_videos=())
    shutil.copytree(theirs, "models/action", dirs_exist_ok=True)  # in the place of a training, which it is not
    assert "--trust-code" in command("evaluate", "model=models/action").err
    assert "Frame-mAP" in command("evaluate", f"model={theirs}", "--trust-code").out


def wait_in_a_run(pipe):
    with tracked(Workspace(), "sweep") as run:
        pipe.send([run.id, run.start_child("trial-00", {}).id])
        signal.pause()


@pytest.mark.parametrize("shared_store", [False, True])
def test_a_command_closes_the_runs_of_a_killed_one_and_not_of_a_live_one(
    shared_store, registered, monkeypatch, tmp_path
):
    monkeypatch.chdir(root := registered.copy(tmp_path / "workspace").root)
    if shared_store:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shutil.copy('mlflow.db', tmp_path)}")

    def statuses_after_a_command(*runs):
        with tracked(Workspace(), "evaluate") as ours:
            return [ours.client.get_run(run).info.status for run in runs]

    receiver, sender = multiprocessing.Pipe()
    (process := multiprocessing.get_context("fork").Process(target=wait_in_a_run, args=[sender])).start()
    sender.close()
    try:
        runs = receiver.recv()
        with connected(root) as client:  # with no lock here, it is another workspace's, or version 0.1 left it
            foreign = client.create_run("1", tags={"actorlab.flow": "evaluate"}).info.run_id
        assert statuses_after_a_command(*runs) == ["RUNNING", "RUNNING"]
    finally:
        process.kill()
        process.join()
    assert statuses_after_a_command(*runs, foreign) == ["KILLED", "KILLED", "RUNNING" if shared_store else "KILLED"]
    assert not list(root.glob(".actorlab/locks/run-*"))
