"""Importing each family, on files of random weights.

PyTorchVideo's are made and run by its own code. The others come from `released_files`, and are also held to `RECORDED`.
"""

import json
import sys
from collections import defaultdict
from itertools import product
from types import ModuleType

import numpy as np
import pytest
import torch
from released_files import Released, pooled
from safetensors.torch import save
from tiny import action_task

import actorlab
from actorlab.core.errors import UserError
from actorlab.models.action.batches import ActionBatch, ActorIndex, ClipSample, FrameInputs
from actorlab.models.action.card import ModelCard
from actorlab.models.action.converters.convert import convert_checkpoint, import_weights
from actorlab.models.action.init_checkpoint import InitCheckpoint
from actorlab.models.action.model import ActionModel
from actorlab.models.action.network import ActionSettings
from actorlab.models.weights import read_state_dict
from benchmarks.reference_models import with_random_norms

CLASSES = ["jump", *(f"action {number}" for number in range(79))]
BOXES = torch.tensor([[4.0, 6, 40, 60], [30, 2, 78, 50]])
ROIS = torch.nn.functional.pad(BOXES, (1, 0))
# Each box's first three logits, as the model classes of PySlowFast 1.0 and of AlphAction computed them from the same
# tensors and clips. They loaded every tensor, PySlowFast through its own table of Caffe2's names.
RECORDED = {
    "SLOWFAST_32x2_R50": [0.1965, 0.193, -1.4166, 0.1921, 0.1458, -1.4705],
    "SLOWFAST_4x16_R50": [0.7019, 1.1356, -0.0382, 0.6735, 1.1859, 0.1005],
    "SLOWFAST_32x2_R101_50_50": [-1902.5, -3591.58, -9025.47, -1429.88, -3989.46, -9555.65],
    "SLOWFAST_64x2_R101_50_50": [-2791.56, -5108.27, -12468.15, -2093.72, -5028.35, -12214.72],
    "SlowFast with its configuration": [-871.99, -1196.62, -3309.49, -842.39, -1221.52, -3608.25],
    "I3D": [-0.4267, -0.9115, 0.9928, -0.2901, -0.9684, 1.3088],
    "I3D with its configuration": [-0.4575, -0.8295, 0.9567, -0.3184, -0.8489, 1.3861],
    "dense": [0.0698, -1.5506, 0.003, 0.146, -1.6345, 0.1012],
    "serial": [0.6133, -0.1547, -0.7285, 0.6909, -0.2484, -0.8467],
    "parallel": [0.1023, 4.3578, -2.2944, -0.0518, 4.7366, -2.3977],
    "dense R101": [1.7937, -1.366, -0.318, 1.8092, -1.4072, -0.3057],
}


def clip_of(frames):
    return torch.randint(256, (1, frames, 64, 80, 3), generator=torch.Generator().manual_seed(1), dtype=torch.uint8)


CLIP = clip_of(64)


def our_logits(folder, clip=CLIP, **context):
    """The card alone says which of the clip's frames the model sees."""
    model = ActionModel.load(folder)
    card = model.card
    frames = (
        (clip.shape[1] // 2 + card.clip.times(0, card.input_spec.own_slow_frames) * card.clip.fps).round().astype(int)
    )
    inputs = FrameInputs([clip[:, frames]], [ROIS])
    with torch.no_grad():
        return model.network(ActionBatch(inputs, ActorIndex.of([ClipSample(0, np.arange(2), None)]), **context))[0]


def same(ours, theirs):
    assert theirs.std() > 0.1
    torch.testing.assert_close(ours, theirs, atol=1e-4 * theirs.abs().max().item(), rtol=0)


def as_recorded(ours, name):
    same(ours[:, :3].flatten(), torch.tensor(RECORDED[name]))


def alphaction_file(folder, structure, depth=50):
    """Its R50 models are 4x16, and its R101 models 8x8."""
    theirs = Released("alphaction", depth, alpha=8 if depth == 50 else 4)
    people = pooled(theirs.slowfast(CLIP), BOXES)
    memory = torch.randn(61, 5, 2304, generator=torch.Generator().manual_seed(2))
    memory[30], memory[30, :2] = 0, people
    return theirs.aia_head(people, memory, structure), memory, theirs.save(folder / "model.pth")


@pytest.fixture(scope="module")
def alphaction(tmp_path_factory):
    return alphaction_file(tmp_path_factory.mktemp("aia"), "dense")


@pytest.fixture
def pytorchvideo(monkeypatch):
    """Makes one of its models, with norms that do something, and saves it as it releases them."""
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)  # fvcore calls it on import
    from pytorchvideo.models import hub, slowfast

    def make(path, name, **options):
        torch.manual_seed(0)
        model = with_random_norms(getattr(slowfast if name == "create_slowfast" else hub, name)(**options))
        torch.save({"model_state": model.state_dict()}, path)
        return model.requires_grad_(False)

    return make


def pytorchvideo_inputs(clip, alpha):
    fast = ((clip / 255 - 0.45) / 0.225).permute(0, 4, 1, 2, 3)
    return [fast[:, :, torch.linspace(0, fast.shape[2] - 1, fast.shape[2] // alpha).long()], fast] if alpha else fast


@pytest.mark.slow
def test_pytorchvideos_detector(pytorchvideo, tmp_path):
    theirs = pytorchvideo(tmp_path / "file", "slowfast_r50_detection", head_activation=None)
    import_weights(tmp_path / "file", CLASSES, tmp_path / "model", None)
    same(our_logits(tmp_path / "model"), theirs(pytorchvideo_inputs(CLIP[:, ::2], 4), ROIS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "backbone", "alpha"),
    [
        ("i3d_r50", {}, "{kind: i3d}", None),
        (
            "create_slowfast",
            {"slowfast_fusion_conv_kernel_size": (5, 1, 1), "slowfast_fusion_conv_stride": (8, 1, 1)},
            "{kind: slowfast}",
            8,
        ),
        ("slowfast_16x8_r101_50_50", {}, "{kind: slowfast, depth: 101}", 4),
    ],
)
def test_a_training_starts_with_pytorchvideos_features(
    pytorchvideo, prepared, tmp_path, name, options, backbone, alpha
):
    theirs, clip = pytorchvideo(tmp_path / "file", name, **options), clip_of(16)
    maps = torch.nn.Sequential(*theirs.blocks[: 5 if alpha else 6])(pytorchvideo_inputs(clip, alpha))
    expected = torch.cat([maps[0], maps[1].unflatten(2, (-1, alpha)).mean(3)], dim=1) if alpha else maps
    task, _ = action_task(prepared, f"action.backbone={backbone}", "clip.frames=16", start=tmp_path / "file")
    with torch.no_grad():
        same(task.build_model().encoder.backbone(clip).permute(0, 4, 1, 2, 3), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "family", "options"),
    [
        ("SLOWFAST_32x2_R50", "caffe2", {}),
        ("SLOWFAST_4x16_R50", "caffe2", {"alpha": 8}),
        ("SLOWFAST_32x2_R101_50_50", "pyslowfast", {"depth": 101, "non_local": True}),
        ("SLOWFAST_64x2_R101_50_50", "caffe2", {"depth": 101, "non_local": True}),
    ],
)
def test_pyslowfasts_detectors(tmp_path, name, family, options):
    theirs, clip = Released(family, **options), clip_of(128 if "64x2" in name else 64)
    classifier = "pred" if family == "caffe2" else "head.projection"
    expected = theirs.linear(classifier, pooled(theirs.slowfast(clip), BOXES), 80, as_conv=False)
    import_weights(theirs.save(tmp_path / f"{name}.pkl"), CLASSES, tmp_path / "model", None)
    same(ours := our_logits(tmp_path / "model", clip), expected)
    as_recorded(ours, name)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["SlowFast", "I3D"])
def test_the_configuration_saved_in_a_checkpoint_is_followed(tmp_path, kind):
    """Each of its values is one that no published model of those shapes has."""
    cfg = {"TRAIN": {"DATASET": "ava"}, "DETECTION": {"ENABLE": True, "ALIGNED": True}}
    if kind == "I3D":
        theirs, clip = Released("pyslowfast"), CLIP
        maps = theirs.i3d(clip[:, :16, :32, :32])
        cfg |= {"DATA": {"NUM_FRAMES": 32, "SAMPLING_RATE": 2}, "NONLOCAL": {"GROUP": [[1]] * 4}}
    else:
        theirs, clip = Released("pyslowfast", depth=101, non_local=True), clip_of(32)
        maps = theirs.slowfast(clip[:, :16])
        cfg |= {
            "DATA": {"NUM_FRAMES": 16, "SAMPLING_RATE": 2, "MEAN": [0.4, 0.45, 0.5], "STD": [0.2, 0.25, 0.3]},
            "SLOWFAST": {"ALPHA": 8},
            "AVA": {"BGR": True},
            "NONLOCAL": {"POOL": [[[1, 2, 2]] * 2] * 4},
        }
    theirs.linear("head.projection", maps.mean((2, 3)), 80, as_conv=False)
    import_weights(theirs.save(tmp_path / "file", cfg=json.dumps(cfg)), CLASSES, tmp_path / "model", None)
    as_recorded(our_logits(tmp_path / "model", clip), f"{kind} with its configuration")


@pytest.mark.slow
@pytest.mark.parametrize(("structure", "depth"), [("serial", 50), ("parallel", 50), ("dense", 101)])
def test_alphactions_other_models(tmp_path, structure, depth):
    expected, memory, path = alphaction_file(tmp_path, structure, depth)
    import_weights(path, CLASSES, tmp_path / "model", None)
    same(ours := our_logits(tmp_path / "model", memory=memory[None]), expected)
    as_recorded(ours, structure if depth == 50 else "dense R101")


def outline(path, blocks=6, temporal_blocks=6, lateral=7, **entries):
    """A PySlowFast file with only the few tensors that tell its architecture."""
    shapes = {"s1.pathway0_stem.conv.weight": 1, "s1_fuse.conv_f2s.weight": lateral}
    for pathway, block in product((0, 1), range(blocks)):
        shapes[f"s4.pathway{pathway}_res{block}.branch2.a.weight"] = 3 if block < temporal_blocks else 1
    if blocks > temporal_blocks:
        shapes["s4.pathway0_nonlocal6.conv_g.weight"] = 1
    state = {name: torch.zeros(1, 1, span, 1, 1) for name, span in shapes.items()}
    torch.save({"model_state": state | {"head.projection.bias": torch.zeros(80)}, **entries}, path)
    return path


def test_a_file_that_may_be_either_of_two_networks_is_asked_about(command, tmp_path):
    (tmp_path / "labels.txt").write_text("\n".join(CLASSES))
    r101, r50 = outline(tmp_path / "r101.pkl", blocks=23, lateral=5), outline(tmp_path / "r50.pkl")
    for path, question in ((r101, "Give --frames."), (r50, "Give --aligned or --no-aligned.")):
        result = command("import-weights", path, "--labels", tmp_path / "labels.txt", "--out", tmp_path / "model")
        assert result.code != 0 and question in " ".join(result.err.split())
    assert convert_checkpoint(r101, frames=64)[1].clip.frames == 64
    assert convert_checkpoint(r101.rename(tmp_path / "ava_16x8.pkl"))[1].clip.frames == 64
    assert [convert_checkpoint(r50, aligned=one)[1].action.roi_aligned for one in (False, True)] == [False, True]
    assert convert_checkpoint(r50, to_train=True)[1].blueprint.alpha == 4


@pytest.mark.parametrize(("name", "lateral"), [("own_8x8.pkl", 5), ("file.pkl", 3)])
def test_alpha_is_asked_for_where_no_published_model_fits(tmp_path, name, lateral):
    path = outline(tmp_path / name, lateral=lateral)
    with pytest.raises(UserError, match=r"no published model\. Give --alpha .*action\.backbone\.alpha"):
        InitCheckpoint.open(path, ActionSettings(backbone={"kind": "slowfast"}))
    assert (
        InitCheckpoint.open(path, ActionSettings(backbone={"kind": "slowfast", "alpha": 2})).card.blueprint.alpha == 2
    )


@pytest.mark.parametrize(
    ("cfg", "message"),
    [
        ("SLOWFAST: {ALPHA: 8}", "has alpha=8, but 4 was given"),
        ("RESNET: {STRIDE_1X1: true}", "STRIDE_1X1=True, which our networks do not support"),
        ("DETECTION: {ENABLE: true, ROI_XFORM_RESOLUTION: 8}", "ROI_XFORM_RESOLUTION=8"),
        ("DATA: {NUM_FRAMES: many}", "Cannot read the configuration"),
        ("DATA: [", "Cannot read the configuration"),
    ],
)
def test_a_saved_configuration_that_cannot_be_followed_is_refused(tmp_path, cfg, message):
    with pytest.raises(UserError, match=message):
        convert_checkpoint(outline(tmp_path / "file", cfg=cfg), alpha=4, aligned=False)


def test_a_model_stored_by_version_0_1_keeps_alpha_4(tmp_path):
    blueprint = {"lateral_span": 5, "lateral_norm": False, "temporal_res4_blocks": 6, "own_slow_frames": True}
    parts = {"clip": {"frames": 8, "stride": 2, "fps": 1}, "action": {"backbone": {"kind": "slowfast"}}}
    (tmp_path / "model.json").write_text(
        json.dumps({"format_version": 1, "classes": [], "blueprint": blueprint} | parts)
    )
    (tmp_path / "model.safetensors").write_bytes(save({}))
    card = ModelCard.load(tmp_path)
    assert card.clip.times(0, card.input_spec.own_slow_frames)[8:].tolist() == [-5, 3]
    with pytest.raises(UserError, match="to have alpha=4"):
        InitCheckpoint.open(tmp_path, ActionSettings(backbone={"kind": "slowfast", "alpha": 8}))


@pytest.mark.slow
@pytest.mark.parametrize("merged_norms", [False, True])
def test_lfb_and_its_baseline(tmp_path, merged_norms):
    baseline, with_bank = (Released("caffe2", merged_norms=merged_norms) for _ in range(2))
    expected = baseline.linear("pred", pooled(baseline.i3d(CLIP[:, ::2]), BOXES), 80, as_conv=False)
    import_weights(baseline.save(tmp_path / "baseline.pkl"), CLASSES, tmp_path / "baseline", None)
    same(ours := our_logits(tmp_path / "baseline"), expected)
    if not merged_norms:
        as_recorded(ours, "I3D")

    bank = torch.randn(300, 2048)
    expected = with_bank.lfb_head(pooled(with_bank.i3d(CLIP[:, ::2]), BOXES), bank)
    with pytest.raises(UserError, match="--bank-model"):
        import_weights(with_bank.save(tmp_path / "lfb.pkl"), CLASSES, tmp_path / "lfb", None)
    import_weights(tmp_path / "lfb.pkl", CLASSES, tmp_path / "lfb", tmp_path / "baseline")
    same(our_logits(tmp_path / "lfb", bank=bank[None]), expected)


@pytest.mark.slow
def test_alphaction_predicts_with_no_training(alphaction, command, tmp_path, small_sample, prepared):
    expected, memory, path = alphaction
    (tmp_path / "labels.txt").write_text("\n".join(CLASSES))
    assert command("import-weights", path, "--labels", tmp_path / "labels.txt", "--out", tmp_path / "model").code == 0
    same(
        our_logits(tmp_path / "model", memory=memory.roll(1, 1).index_copy(0, torch.tensor([30]), memory[:1])[None]),
        expected,
    )
    as_recorded(expected, "dense")
    predicted = actorlab.load(tmp_path / "model").predict(
        small_sample / "videos/train-00.mkv", boxes=prepared.dataset.boxes[:1]
    )
    assert (len(predicted), predicted.score[:14].sum()) == (80, pytest.approx(1))


@pytest.mark.slow
def test_hie_starts_from_alphaction(alphaction, prepared):
    theirs = read_state_dict(alphaction[2])
    parts = "action.backbone={kind: slowfast}", "action.interaction={blocks: PMPM, reach: 1, width: 32}"
    parts += "clip.frames=8", "action.actor=roi", "action.scene=none", "action.hidden=[48, 48]"
    task, _ = action_task(prepared, *parts, start=alphaction[2])
    ours, ia = task.build_model().state_dict(), "roi_heads.action.feature_extractor.ia_structure"
    assert ours["interaction.blocks.M2.key_times"].equal(
        theirs[f"{ia}.M_block_2.temporal_position_k"][29:32].flatten(1)
    )
    assert ours["interaction.mixes.3"].softmax(0)[2].min() > 0.999
    assert ours["hidden.1.weight"].equal(theirs["roi_heads.action.feature_extractor.fc2.weight"])
    assert task.load(np.array([0]), [0]).inputs.inputs.clips[0].shape[1] == 8 + 1  # its slow frame travels with it
    with pytest.raises(UserError, match=r"need action\.backbone to have depth=50"):
        action_task(prepared, "action.backbone={kind: slowfast, depth: 101}", start=alphaction[2])


@pytest.mark.slow
def test_no_tensor_is_skipped_or_invented(alphaction, tmp_path):
    state = read_state_dict(alphaction[2])
    missing = {name: one for name, one in state.items() if name != "backbone.slow.res_nl2.res_1.btnk.conv2.bn.bias"}
    for changed, message in (
        (state | {"extra.weight": torch.ones(1)}, "extra"),
        (missing, r"2\.slow\.1\.b\.norm\.bias"),
    ):
        torch.save(changed, tmp_path / "file")
        with pytest.raises(UserError, match=message):
            import_weights(tmp_path / "file", CLASSES, tmp_path / "model", None)
    with pytest.raises(UserError, match="80 outputs, but the label map has 60"):
        import_weights(alphaction[2], CLASSES[:60], tmp_path / "model", None)


def test_alphactions_own_classes_are_read_past_without_its_code(tmp_path, monkeypatch):
    name = "alphaction.structures.memory_pool"
    module = ModuleType(name)
    module.MemoryPool = type("MemoryPool", (), {"__module__": name})
    pool = module.MemoryPool()
    pool.cache = defaultdict(dict, film={900: torch.ones(2)})
    with monkeypatch.context() as patch:
        for package in ("alphaction", "alphaction.structures", name):
            patch.setitem(sys.modules, package, module)
        torch.save({"model": {"module.w": torch.ones(1)}, "person_pool": pool}, tmp_path / "file")
    assert list(read_state_dict(tmp_path / "file")) == ["w"]


def test_pretrained_never_falls_back_to_random(prepared):
    with pytest.raises(UserError, match=r"needs action\.start_from"):
        action_task(prepared, "action.backbone={kind: i3d}")


def test_a_new_class_list_keeps_rows_by_name(prepared, tmp_path):
    task, _ = action_task(prepared)
    network = task.build_model()
    network.classifier.bias.data = torch.arange(1.0, 8)
    task.card = task.card.model_copy(update={"classes": ("wave", "a", "b", "c", "d", "e", "jump")})
    task.save(network, tmp_path / "old")
    started = action_task(prepared, "seed=1", start=tmp_path / "old")[0].build_model()
    assert dict(zip(prepared.dataset.classes, started.classifier.bias.tolist(), strict=True)) == dict.fromkeys(
        prepared.dataset.classes, 0
    ) | {"wave": 1, "jump": 7}
    assert all(
        torch.equal(*pair) for pair in zip(started.encoder.parameters(), network.encoder.parameters(), strict=True)
    )
