import io
import json
import re
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from tiny import (
    ROOT,
    action_task,
    joined_backbone,
    own_backbone,
    sample_settings,
    save_random_detector,
    save_random_image_model,
)

import actorlab
from actorlab.data.tables import BOX
from actorlab.inference.bundle import ClassesCard, make_bundle
from actorlab.inference.export.actions import export_action
from actorlab.inference.export.folder import export_bundle
from actorlab.inference.export.graphs import OnnxSession
from actorlab.models.action.batches import ClipSample, KeyframeIndex, PixelReader
from actorlab.models.action.model import ActionModel
from actorlab.models.action.rescoring import Rescorer, RescoreSettings
from actorlab.models.action.task import TrainInputs
from actorlab.models.action.zero_shot import fill_zero_shot_head
from actorlab.models.detection.detector import DETECTOR_CARD, DetectorCard, load_detector
from actorlab.models.detection.ensemble import Ensemble, EnsembleCard
from actorlab.models.detection.rcnn.network import CascadeRCNN
from actorlab.models.weights import save_model
from actorlab.video.clips import ViewSpec
from actorlab.video.store import open_stored

pytestmark = pytest.mark.slow

VIDEO = "test-00"
CONTEXT = (
    "action.interaction={blocks: PMOPM, reach: 1, people: 3, width: 16}",
    "action.bank={block: attention, seconds: 4, people: 2, threshold: 0.6, width: 16, layers: 1}",
)
JOINED, VJEPA2 = "joined", "vjepa2"  # these stand for settings that name a folder
KINDS = {
    "crops": (["action.exclusive=[walk left, walk right]", "action.hidden=[16]"], {}),
    "frozen": (["action.backbone.frozen_stages=all", "action.standardise=true", "action.temporal=motion"], {}),
    "crops in context": ([*CONTEXT, "clip.test_size=[32, 48]", "clip.test_flip=true", "action.centre=true"], {}),
    "zero-shot": ([JOINED, "action.zero_shot=true", "action.moments=true", "action.temporal=motion"], {}),
    "joined rois": ([JOINED, "action.actor=roi", "action.moments=true"], {}),
    "attentive": ([VJEPA2, "action.temporal=attention", "clip.test_size=[32, 48]"], {}),
    "rois in context": (
        [*CONTEXT, "action.actor=roi", "action.scene=transformer", "action.temporal=motion", "clip.size=96"],
        {"multi_label": False, "background": True},
    ),
}


def randomised(network):
    """Many layers start at or near zero, and would hide whatever leads to them."""
    for layer in network.modules():
        if isinstance(layer, torch.nn.Linear):
            torch.nn.init.normal_(layer.weight, std=layer.in_features**-0.5)
    for parameter in network.parameters():
        parameter.data += (parameter == 0) * torch.randn_like(parameter) * 0.05
    return network.eval()


def action_model(prepared, *overrides, **fields):
    settings = sample_settings(*overrides)
    card = settings.model_card(prepared, TrainInputs(ROOT, ROOT))
    torch.manual_seed(0)
    first_stage = action_model(prepared, "clip.expand=1.2") if settings.action.has_bank else None
    card = card.model_copy(update=fields | {"bank_width": first_stage.network.actor_width if first_stage else 0})
    network = randomised(card.build())
    if card.zero_shot:
        fill_zero_shot_head(network, card, ROOT)
    return ActionModel(card, network, card.hardware(), first_stage)


def save_bundle(folder, model, members, threshold, **parts):
    save_model(model.network, model.card, "model.json", folder / "action")
    detectors = {name: load_detector(folder / name, None) for name in members}
    ensemble = Ensemble(EnsembleCard(members=members, threshold=threshold), detectors)
    make_bundle(folder / "action", ensemble, folder / "bundle", **parts)
    return folder / "bundle"


def people_by_second(*counts):
    rng, total = np.random.default_rng(0), sum(counts)
    corners = rng.uniform(-0.05, 0.8, (total, 2))
    people = pd.DataFrame(np.hstack([corners, corners + rng.uniform(0.1, 0.4, (total, 2))]), columns=BOX)
    scores = np.concatenate([np.linspace(1, 0.1, count) for count in counts])
    return people.assign(video=VIDEO, seconds=np.repeat(np.arange(len(counts), dtype=float), counts), score=scores)


def pixels_by_second(model, graph, view, people, entries):
    keyframes, inputs = KeyframeIndex(people), {}
    for number, seconds in enumerate(keyframes.seconds):
        sample = ClipSample(number, keyframes.rows_of(number), ViewSpec(view.size, view.flip))
        read = PixelReader(keyframes, entries, model.card.input_spec).read([sample])
        parts = (
            (read.clips[0][0], read.rois[0][:, 1:])
            if graph.actor == "roi"
            else (read.clips[: len(sample.rows)], read.clips[-1])
        )
        inputs[seconds] = dict(zip(graph.inputs, parts, strict=False))
    return inputs


def filled(window, features, seconds):
    table = torch.zeros(len(window.offsets), window.people, window.width)
    for row, offset in zip(table, window.offsets, strict=True):
        for slot, feature in zip(row, features.get(seconds + offset, ()), strict=False):
            slot[:] = torch.from_numpy(feature)
    return table


@pytest.mark.parametrize("kind", KINDS)
def test_following_the_card_gives_pytorchs_scores_for_0_1_and_50_people(kind, prepared, tmp_path):
    overrides, fields = KINDS[kind]
    if overrides[0] == JOINED:
        overrides = [joined_backbone(tmp_path), *overrides[1:]]
    elif overrides[0] == VJEPA2:
        save_random_image_model(tmp_path / VJEPA2, VJEPA2)
        overrides = [f"action.backbone={{kind: vjepa2, name: '{tmp_path / VJEPA2}'}}", *overrides[1:]]
    model, people = action_model(prepared, *overrides, **fields), people_by_second(1, 50, 0, 3)
    action = export_action(model, tmp_path)
    session, features, looks = OnnxSession(tmp_path / action.file), {}, []
    windows = {name: window for name in ("bank", "memory") if (window := getattr(action, name))}
    if bank := action.bank:
        stage, confident = bank.first_stage, people[people.score >= bank.threshold]
        pixels = pixels_by_second(model.first_stage, stage, stage.looks[0], confident, prepared.entries)
        features["bank"] = {at: OnnxSession(tmp_path / stage.file).run(inputs)[0] for at, inputs in pixels.items()}
    blank = {name: filled(window, {}, 0) for name, window in windows.items()}
    for view in action.looks:
        pixels = pixels_by_second(model, action, view, people, prepared.entries)
        if action.memory:
            features["memory"] = {at: session.run(inputs | blank)[1] for at, inputs in pixels.items()}
        parts = [
            session.run(inputs | {name: filled(window, features[name], at) for name, window in windows.items()})[0]
            for at, inputs in pixels.items()
        ]
        looks.append(np.concatenate(parts)[:, action.mirrored_classes if view.flip else slice(None)])

    wanted = model.probabilities(people, prepared.entries)
    assert np.ptp(wanted, axis=0).max() > 0.005, "people must differ by far more than the tolerance"
    np.testing.assert_allclose(np.mean(looks, axis=0), wanted, rtol=0, atol=1e-4)
    nobody = {name: tensor[:0] if name in ("crops", "boxes") else tensor for name, tensor in pixels[0].items()}
    assert session.run(nobody | blank)[0].shape == (0, len(model.card.classes))


@pytest.fixture(scope="module")
def exported(prepared, tmp_path_factory):
    """A folder with a `bundle` of an action model, a cascade and a DETR, and its `export`."""
    folder = tmp_path_factory.mktemp("exported")
    network = "detector.network={strides: [4, 8], anchor_sizes: [17, 34, 68], proposals: 200}"
    member = sample_settings(network).detector.members["near"]
    card = DetectorCard(network=member.network, pictures=member.pictures, full_precision=True)
    torch.manual_seed(0)
    save_model(randomised(CascadeRCNN(card.network, download=False)), card, DETECTOR_CARD, folder / "cascade")
    save_random_detector(folder / "detr")
    model = action_model(prepared)
    classes = ClassesCard(thresholds=dict.fromkeys(model.card.classes, 0) | {"walk left": 1})
    bundle = save_bundle(folder, model, {"cascade": {}, "detr": {"weight": 3}}, 0.5, classes=classes)
    export_bundle(actorlab.load(bundle).bundle, folder / "export")
    return folder


@pytest.mark.parametrize("count", [0, 1, 50])
def test_the_cascade_finds_the_same_people(count, exported, prepared):
    detector, video = load_detector(exported / "cascade", None), open_stored(prepared.entries[VIDEO])
    (wanted,), (picture,) = detector.detect(video, np.ones(1)), detector.card.pictures.read(video, np.ones(1))
    between = np.append(1, wanted[:, 4])[count : count + 2].mean()
    inputs = {"picture": torch.from_numpy(picture), "min_score": torch.tensor(between).float()}
    (found,) = OnnxSession(exported / "export/detector-cascade.onnx").run(inputs)
    assert found.shape == (count, 5)
    np.testing.assert_allclose(found, wanted[:count], rtol=0, atol=1e-4)


def test_the_documented_example_agrees_with_predict(exported, small_sample):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.DOTALL)
    alone, video = "assert not {'torch', 'actorlab'} & set(sys.modules)", small_sample / f"videos/{VIDEO}.mkv"
    printed = subprocess.check_output([sys.executable, "-c", example + alone, exported / "export", video], text=True)
    found = pd.read_csv(io.StringIO(printed), names=["seconds", *BOX, "action", "score"])
    wanted = actorlab.load(exported / "bundle").predict(video).query("action != 'walk left'")
    found, wanted = (rows.sort_values(["seconds", "action", "score"]) for rows in (found, wanted))
    assert len(wanted) > 0 and found.action.tolist() == wanted.action.tolist()
    numbers = ["seconds", *BOX, "score"]
    np.testing.assert_allclose(found[numbers], wanted[numbers].astype(float), rtol=0, atol=0.01)


def test_the_command_replaces_an_export_and_names_what_it_leaves_out(command, exported, prepared, tmp_path):
    model, out = action_model(prepared), shutil.copytree(exported / "export", tmp_path / "out")
    rules = RescoreSettings(company=[{"together": "walk left", "alone": "walk right", "strength": 1}])
    save_random_detector(tmp_path / "only")
    rescorer = Rescorer(rules, list(model.card.classes), tmp_path)
    result = command(
        "export",
        save_bundle(tmp_path, model, {"only": {}}, 0.5, rescorer=rescorer),
        "--out",
        out,
        "--video-size",
        300,
        100,
    )
    assert result.code == 0
    assert {path.name for path in out.iterdir()} == {"action.onnx", "detector-only.onnx", "export.json"}
    card = json.loads((out / "export.json").read_text())
    assert (card["format_version"], card["classes"]) == (1, list(model.card.classes))
    assert card["detector"]["members"]["only"]["size"] == [128, 42]
    assert "walk left to walk right" in card["not_in_graphs"]["rescoring"] in result.out
    assert str(ROOT).encode() not in (out / "action.onnx").read_bytes()


@pytest.mark.parametrize("name", ["notes.txt", "export.json"])
def test_a_folder_with_anything_else_is_left_alone(name, command, exported, tmp_path):
    out = shutil.copytree(exported / "export", tmp_path / "out")
    (out / name).write_text("{}")
    result = command("export", exported / "bundle", "--out", out)
    assert (result.code, "not part of an export" in result.err, (out / name).read_text()) == (2, True, "{}")


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ("maps if maps.sum() > 0 else -maps", "maps.sum() > 0"),
        ("maps + len(clips)", "len(clips)"),
        ("maps + torch.compiler.is_exporting()", "differs from PyTorch"),
    ],
)
def test_a_backbone_that_cannot_be_exported_is_refused(answer, cause, command, prepared, tmp_path):
    module = f"own{len(answer)}"
    (tmp_path / f"{module}.py").write_text(own_backbone(answer))
    backbone = f"action.backbone={{kind: custom, name: '{module}:Own', temporal_kernels: [1, 3, 3, 3, 3]}}"
    task, _ = action_task(prepared, backbone, root=tmp_path)
    task.save(randomised(task.build_model()), tmp_path / "model")
    result = command("export", tmp_path / "model", "--out", tmp_path / "out", "--trust-code")
    assert (result.code, cause in result.err, (tmp_path / "out").exists()) == (2, True, False), result.err
