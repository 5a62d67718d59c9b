"""`actorlab run`, and how it and `dvc repro` follow inputs that are not settings."""

import re
import shutil

import pytest
from tiny import own_backbone

from actorlab.models.action.model import model_hash
from actorlab.pipeline.stages import STAGES

pytestmark = pytest.mark.slow

TRAINING = ["bank", "train-action", "evaluate", "register"]
INFLATED = "    name: test_resnet\n    pretrained: false\n    temporal_kernels: [3, 3, 3, 1, 1]\n"
CUSTOM = "    kind: custom\n    name: nets:Own\n"
LR = "lr: {}\n  max_grad_norm"


def run(shell, *arguments):
    """The stages that ran, and were not restored or reused."""
    return re.findall(r"Running stage '(.*)'", shell("actorlab", "run", *arguments))


def is_clean(shell):
    return "Data and pipelines are up to date" in shell("dvc", "status")


def candidate_is_the_model(shell):
    version = shell.mlflow.get_model_version_by_alias("action", "candidate")
    return version.tags["actorlab.model_hash"] == model_hash(shell.root / "models/action")


@pytest.fixture(scope="module")
def unused(new_workspace):
    shell = new_workspace(prepared=False)
    (shell.root / "nets.py").write_text(own_backbone("maps.relu()"))
    shell.edit("params.yaml", INFLATED, CUSTOM)
    shell.edit("params.yaml", "steps: 20", "steps: 3")
    return shell


@pytest.fixture(scope="module")
def finished(unused, tmp_path_factory):
    shell = unused.copy(tmp_path_factory.mktemp("finished"))
    assert run(shell) == list(STAGES)
    return shell


@pytest.fixture
def shell(finished, tmp_path_factory):
    return finished.copy(tmp_path_factory.mktemp("a copy"))


def test_it_leaves_nothing_for_dvc_or_for_itself(finished):
    assert (is_clean(finished), finished.repro(), run(finished)) == (True, [], [])
    tags = finished.mlflow.get_model_version_by_alias("action", "candidate").tags
    assert (finished.root / "models/action/made-from.txt").read_text().startswith(tags["actorlab.inputs"])


def test_dvc_repro_gives_the_same_lock_and_sees_a_backbone_that_it_had_not_listed(unused, finished, tmp_path):
    shell = unused.copy(tmp_path)
    assert (shell.repro(), is_clean(shell)) == (list(STAGES), True)
    assert model_hash(shell.root / "models/action") == model_hash(finished.root / "models/action")
    assert (shell.root / "dvc.lock").read_text() == (finished.root / "dvc.lock").read_text()

    shell.edit("nets.py", "maps.relu()", "maps.tanh()")
    for stage in ("evaluate", "register"):
        assert "differs in nets.py" in shell("actorlab", stage, code=2)
    assert (shell.repro(), candidate_is_the_model(shell)) == (TRAINING, True)


def test_going_back_to_earlier_settings_trains_nothing_and_moves_the_candidate_back(shell):
    shell.edit("params.yaml", LR.format(0.003), LR.format(0.002))
    assert run(shell) == TRAINING
    shell.edit("params.yaml", LR.format(0.002), LR.format(0.003))
    assert (run(shell), candidate_is_the_model(shell), is_clean(shell)) == (["register"], True, True)


def test_overrides_are_not_recorded_until_they_are_in_params_yaml(shell):
    lock = (shell.root / "dvc.lock").read_text()
    assert run(shell, "train-action", "train.lr=0.002") == ["bank", "train-action"]
    assert ((shell.root / "dvc.lock").read_text(), is_clean(shell)) == (lock, True)
    shell.edit("params.yaml", LR.format(0.003), LR.format(0.002).replace("\n", "\n  loaders: 0\n"))
    assert (run(shell), is_clean(shell), len(shell.runs("train-action"))) == (["evaluate", "register"], True, 2)


def test_an_override_of_the_proposals_works_before_any_are_recorded(unused, tmp_path):
    assert run(unused.copy(tmp_path), "propose.every=2") == list(STAGES)


def test_a_dependency_that_the_user_adds_trains_again(shell):
    (shell.root / "encoder.pt").write_text("weights")
    shell.edit("dvc.yaml", "      - prepared\n      - bank\n", "      - prepared\n      - bank\n      - encoder.pt\n")
    assert run(shell, "train-action") == ["train-action"]


def test_an_edit_during_a_run_is_not_recorded_with_the_old_model(shell):
    edit = "sed -i s/steps:.3$/steps:\\ 4/ params.yaml && touch edited"
    shell.edit("dvc.yaml", "  bank:\n", f"  edit:\n    cmd: {edit}\n    outs: [edited]\n  bank:\n")
    shell.edit("dvc.yaml", "actorlab bank\n    deps:\n", "actorlab bank\n    deps:\n      - edited\n")
    assert run(shell, "train-action") == ["bank", "train-action"]
    assert shell.runs("train-action")[0].data.params["train.steps"] == "4"


def test_a_moved_alias_trains_again(shell):
    shell.mlflow.set_registered_model_alias("action", "base", "1")
    shell.edit("params.yaml", CUSTOM, f"{CUSTOM}  start_from: models:/action@base\n")
    assert (run(shell), shell.repro()) == (TRAINING, ["bank"])  # which asks the registry, and finds no change
    shell.mlflow.set_registered_model_alias("action", "base", "2")
    assert "differs in models:/action@base" in shell("actorlab", "evaluate", code=2)
    assert shell.repro() == TRAINING


def test_dvc_repro_sees_an_upgrade(shell):
    code = shell.root / ".actorlab/code"
    assert not code.is_symlink()  # the copy of the workspace has a copy of the package, which is safe to edit
    (code / "inference/predictor.py").write_text("")
    assert re.findall(r"^(\S+):$", shell("dvc", "status"), re.MULTILINE) == ["register"]


def test_a_clone_and_an_emptied_registry_get_the_model(shell, shell_in, forking, tmp_path):
    shell("git", "add", "--all")
    shell("git", "-c", "user.name=tests", "-c", "user.email=", "commit", "--message", "Record the results")
    clone = shell_in(tmp_path, **forking)
    clone("git", "clone", "--config", "core.symlinks=false", shell.root, ".")
    shutil.copytree(shell.root / ".dvc/cache", tmp_path / ".dvc/cache")
    clone("dvc", "checkout")
    assert "no models:/action@candidate" in clone("actorlab", "promote", code=2)
    assert (clone.repro(), candidate_is_the_model(clone)) == (["register"], True)

    (tmp_path / "mlflow.db").unlink()
    assert (run(clone), candidate_is_the_model(clone)) == (["register"], True)
