"""Change any one input, and exactly the stages that it reaches are out of date: by their keys, and for DVC."""

import shutil
from pathlib import Path

import grimp
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML
from tiny import ROOT, own_backbone, sample_settings

from actorlab.core.section import fingerprint
from actorlab.pipeline import scaffold
from actorlab.pipeline.dvc_file import render_dvc_file
from actorlab.pipeline.scaffold import create_workspace, sync_workspace
from actorlab.pipeline.session import Session
from actorlab.pipeline.stages import STAGES, get_stage
from actorlab.runtime import layout
from actorlab.runtime.params_file import write_params

AFTER_PROPOSE = {"propose", "evaluate", "register"}
AFTER_TRAINING = {"bank", "train-action", "evaluate", "register"}
PARAMS = {
    "action.backbone": {"kind": "custom", "name": "nets:Own"},
    "action.start_from": "weights/start",
    "train.extra_data": {"more": 0.5},
    "detector.members.near.start_from": "weights/detector.pt",
    "propose.members": {"theirs": {"file": "boxes.csv"}},
    "rescore": {"places": [{"action": "stand", "mask": "masks/left.png"}]},
    "evaluate.classes": "classes.txt",
}
# Each input: a file, a module of the package or an override. With it are the stages that it reaches.
FILES = {
    "data/videos/train-00.mkv": set(STAGES),
    "data/more/videos/train-00.mkv": AFTER_TRAINING,
    "data/external/unused.csv": set(),
    "nets.py": AFTER_TRAINING,
    "weights/start/model.safetensors": AFTER_TRAINING,
    "weights/start/first-stage/model.safetensors": AFTER_TRAINING,
    "weights/detector.pt": {"train-detector", *AFTER_PROPOSE},
    "boxes.csv": AFTER_PROPOSE,
    "masks/left.png": {"evaluate", "register"},
    "classes.txt": {"evaluate", "register"},
    "notes.py": set(),
}
MODULES = {
    "video/store.py": set(STAGES),
    "models/detection/task.py": {"train-detector", *AFTER_PROPOSE},
    "models/action/network.py": AFTER_TRAINING,
    "training/loop.py": set(STAGES) - {"prepare"},
    "reports/evaluation.py": {"evaluate", "register"},
    "inference/predictor.py": {"register"},
    "cli/main.py": set(),
}
OVERRIDES = {
    "store.quantizer=3": set(STAGES),
    "data.validation=0.4": set(STAGES),
    "detector.train.lr=0.001": {"train-detector", *AFTER_PROPOSE},
    "propose.max_people=7": AFTER_PROPOSE,
    "seed=1": AFTER_TRAINING,
    "clip.size=16": AFTER_TRAINING,
    "train.lr=0.001": AFTER_TRAINING,
    "evaluate.protocol=hie": {"evaluate", "register"},
    "name=other": {"register"},
    "train.loaders=2": set(),
    "detector.train.workers=2": set(),
    "promote.minimum=0.1": set(),
}
REACHES = FILES | MODULES | OVERRIDES


@pytest.fixture(scope="module")
def root(small_sample, tmp_path_factory):
    """A workspace whose settings name one file of each kind. Nothing is run in it, so the files can hold anything."""
    create_workspace(root := tmp_path_factory.mktemp("graph"), "sample")
    for folder in ("data", "data/more"):
        shutil.copytree(small_sample, root / folder)
    for name in FILES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    write_params(root / "params.yaml", PARAMS)
    sync_workspace(root)
    return root


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    """A copy of the package's source, which the keys are computed from and which the tests can edit."""
    copy = shutil.copytree(layout.PACKAGE, tmp_path_factory.mktemp("code") / "actorlab")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "PACKAGE", copy)
        yield copy
    layout.source_hash.cache_clear()


def hashes(root, *overrides):
    layout.source_hash.cache_clear()
    session = Session(overrides, root)
    return {name: fingerprint(session.lineage(name)) for name in STAGES}


def changed_by(inputs, root, package, *fixed):
    before = hashes(root, *fixed)
    for path in [root / name for name in inputs if name in FILES] + [package / one for one in inputs if one in MODULES]:
        with path.open("ab") as file:
            file.write(b"\n")
    after = hashes(root, *fixed, *(name for name in inputs if name in OVERRIDES))
    return {name for name in STAGES if before[name] != after[name]}


@pytest.mark.parametrize("name", REACHES)
def test_one_input_changes_the_keys_of_the_stages_that_it_reaches(name, root, package):
    assert changed_by([name], root, package) == REACHES[name]


@settings(max_examples=15, suppress_health_check=list(HealthCheck))
@given(names=st.lists(st.sampled_from(list(REACHES)), max_size=3, unique=True))
def test_several_inputs_reach_what_each_does(names, root, package):
    assert changed_by(names, root, package) == set().union(*(REACHES[name] for name in names))


def test_boxes_reach_a_training_only_if_it_reads_them(root, package):
    assert changed_by(["boxes.csv"], root, package, "train.detected=0.5") == AFTER_PROPOSE | AFTER_TRAINING
    assert changed_by(["boxes.csv"], root, package, "propose.boxes=truth") == set()
    assert hashes(root, "train.detected=0.5")["bank"] == hashes(root, "train.detected=0.5", "split=test")["bank"]


@pytest.mark.parametrize("name", [*FILES, *MODULES])
def test_dvc_watches_every_file_that_a_key_does(name, root):
    """DVC must run the first stage that a file reaches. That stage's record then carries the change to the others."""
    entries, path = YAML(typ="safe").load(root / "dvc.yaml")["stages"], Path(name)
    path = layout.CODE_LINK / path if name in MODULES else path
    watching = {stage for stage in STAGES if any(map(path.is_relative_to, entries[stage]["deps"]))}
    assert watching - REACHES[name] <= ({"prepare"} if name.startswith("data/") else set())
    assert set([stage for stage in STAGES if stage in REACHES[name]][:1]) <= watching


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_declares_all_the_code_that_computes_its_result(stage):
    graph = grimp.build_graph("actorlab", cache_dir=None)
    declared = [f"actorlab.{path.removesuffix('.py').replace('/', '.')}." for path in get_stage(stage).sources]
    computing = tuple(f"actorlab.{name}." for name in ("video", "data", "evaluation", "training", "models"))
    modules = [module for module in graph.modules if f"{module}.".startswith(tuple(declared))]
    # The settings tree and the reports import both kinds of model, and compute with neither.
    modules = [module for module in modules if not module.startswith(("actorlab.config", "actorlab.reports"))]
    # The bank takes from this module only the function that lists the true boxes.
    modules = [module for module in modules if (stage, module) != ("bank", "actorlab.models.detection.sources")]
    imported = {one for module in modules for one in graph.find_modules_directly_imported_by(module)}
    earlier = {path for name in get_stage(stage).after for path in get_stage(name).sources}
    declared += [f"actorlab.{path.removesuffix('.py').replace('/', '.')}." for path in earlier]
    assert {one for one in imported if one.startswith(computing) and not f"{one}.".startswith(tuple(declared))} == set()


def test_the_checkout_has_the_files_of_a_new_workspace(tmp_path):
    create_workspace(tmp_path, "sample")
    launchers = {path.relative_to(folder) for folder in (ROOT, tmp_path) for path in folder.glob("flows/*.py")}
    for name in (*launchers, "dvc.yaml", "params.yaml", "MLproject", ".dvcignore", ".dvc/config"):
        assert (ROOT / name).read_text() == (tmp_path / name).read_text(), name
    assert all((ROOT / name).stat().st_mode & 0o100 for name in launchers)


def test_what_a_user_adds_to_dvc_yaml_outlasts_changes_of_the_settings(tmp_path):
    (tmp_path / "nets.py").write_text(own_backbone("maps"))
    plain = sample_settings()
    named = sample_settings("action.backbone={kind: custom, name: 'nets:Own'}", "action.start_from=models:/action@best")
    own = render_dvc_file(None, plain, tmp_path) + "  mine:  # a comment\n    cmd: echo ${seed}\n"
    own = own.replace("      - proposals\n", "      - proposals\n      - extra.txt\n", 2)
    own = own.replace("    cmd: actorlab bank\n", "    cmd: nice actorlab bank\n    frozen: true\n")
    own = render_dvc_file(own, plain, tmp_path)
    changed = render_dvc_file(own, named, tmp_path)
    bank = YAML(typ="safe").load(changed)["stages"]["bank"]
    assert ({"nets.py", "extra.txt"} < set(bank["deps"]), bank["always_changed"], bank["frozen"]) == (True,) * 3
    assert render_dvc_file(changed, plain, tmp_path) == own
    assert "  mine:  # a comment\n    cmd: echo ${seed}\n" in own and "nice actorlab bank" in own


def test_a_stale_model_is_refused_with_what_has_changed(root, package):
    session = Session(["propose.boxes=truth"], root)
    with session.writing("train-action", session.output("train-action")) as draft:
        draft.mkdir()
    assert session.model_folder() == root / "models/action"
    (root / "nets.py").write_text("# edited")
    with pytest.raises(ValueError, match=r"differs in nets\.py, train\.lr\."):
        Session(["propose.boxes=truth", "train.lr=0.5"], root).model_folder()


def test_named_files_stay_in_dvc_yaml_while_they_are_missing_or_the_settings_are_invalid(tmp_path):
    (tmp_path / "start.pt").touch()
    named = sample_settings("action.start_from=start.pt")
    text = render_dvc_file(None, named, tmp_path)
    (tmp_path / "start.pt").unlink()
    assert "start.pt" in text == render_dvc_file(text, named, tmp_path) == render_dvc_file(text, None, tmp_path)


def test_files_of_the_same_name_both_count(root, tmp_path):
    masks = [tmp_path / camera / "mask.png" for camera in ("door", "hall")]
    for mask in masks:
        mask.parent.mkdir()
        mask.touch()
    rules = f"rescore.places=[{', '.join(f'{{action: stand, mask: {mask}}}' for mask in masks)}]"
    before = hashes(root, rules)
    masks[0].write_text("edited")
    assert hashes(root, rules)["evaluate"] != before["evaluate"]


def test_another_dvc_project_is_left_alone(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flows").mkdir()
    (tmp_path / "params.yaml").touch()
    (tmp_path / "dvc.yaml").write_text(pipeline := "stages: {evaluate: {cmd: ./evaluate.py, deps: [data]}}")
    assert "not in a workspace" in command("sync").err
    assert ((tmp_path / "dvc.yaml").read_text(), list(tmp_path.glob("flows/*"))) == (pipeline, [])


def test_the_code_is_linked_from_a_cache_on_another_disk(package, tmp_path, monkeypatch):
    create_workspace(root := tmp_path / "workspace", "sample")
    monkeypatch.setattr(scaffold, "PACKAGE", inside := shutil.copytree(package, root / "src/actorlab"))
    (root / ".actorlab").symlink_to((root / ".actorlab").rename(tmp_path / "disk"))
    sync_workspace(root)
    assert (root / layout.CODE_LINK).resolve() == inside
