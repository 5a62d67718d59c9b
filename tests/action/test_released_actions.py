"""Importing each family, on random files in its documented layout. `make bench NAME=parity` uses PyTorchVideo's own."""

import sys
from collections import defaultdict
from types import ModuleType

import numpy as np
import pytest
import torch
from released_files import Released, pooled
from tiny import action_task

import actorlab
from actorlab.components.action.batches import Batch, Frames, Pick, Seating
from actorlab.components.action.released.importing import import_weights
from actorlab.components.action.saved import ActionModel
from actorlab.components.errors import UserError
from actorlab.components.weights import read_torch_file

CLASSES = ["jump", *(f"action {number}" for number in range(79))]
CLIP = torch.randint(256, (1, 64, 64, 80, 3), generator=torch.Generator().manual_seed(1), dtype=torch.uint8)
BOXES = torch.tensor([[4.0, 6, 40, 60], [30, 2, 78, 50]])


def our_logits(folder, **context):
    """The card alone says which of the 64 frames the model sees."""
    model = ActionModel.load(folder)
    card = model.card
    frames = (32 + card.clip.times(0, card.blueprint.own_slow_frames) * card.clip.fps).round().astype(int)
    inputs = Frames([CLIP[:, frames]], [torch.nn.functional.pad(BOXES, (1, 0))])
    with torch.no_grad():
        return model.network(Batch(inputs, Seating.of([Pick(0, np.arange(2), None)]), **context))[0]


def same(ours, theirs):
    assert theirs.std() > 0.1
    torch.testing.assert_close(ours, theirs, atol=1e-4 * theirs.abs().max().item(), rtol=0)


@pytest.fixture(scope="module")
def alphaction(tmp_path_factory):
    theirs = Released("alphaction")
    people = pooled(theirs.slowfast(CLIP), BOXES)
    memory = torch.randn(61, 5, 2304, generator=torch.Generator().manual_seed(2))
    memory[30], memory[30, :2] = 0, people
    return theirs.aia_head(people, memory), memory, theirs.save(tmp_path_factory.mktemp("aia") / "model.pth")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options", "classifier"),
    [
        ("pytorchvideo", {}, "detection_head.proj"),
        ("caffe2", {}, "pred"),
        ("pyslowfast", {"depth": 101, "non_local": True}, "head.projection"),
    ],
)
def test_slowfast_detectors(tmp_path, family, options, classifier):
    theirs = Released(family, **options)
    expected = theirs.linear(classifier, pooled(theirs.slowfast(CLIP), BOXES), 80, as_conv=False)
    import_weights(theirs.save(tmp_path / "file.pkl"), CLASSES, tmp_path / "model", None, aligned=False)
    same(our_logits(tmp_path / "model"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("merged_norms", [False, True])
def test_lfb_and_its_baseline(tmp_path, merged_norms):
    baseline, with_bank = (Released("caffe2", merged_norms=merged_norms) for _ in range(2))
    expected = baseline.linear("pred", pooled(baseline.i3d(CLIP[:, ::2]), BOXES), 80, as_conv=False)
    import_weights(baseline.save(tmp_path / "baseline.pkl"), CLASSES, tmp_path / "baseline", None, aligned=False)
    same(our_logits(tmp_path / "baseline"), expected)

    bank = torch.randn(300, 2048)
    expected = with_bank.lfb_head(pooled(with_bank.i3d(CLIP[:, ::2]), BOXES), bank)
    with pytest.raises(UserError, match="--bank-model"):
        import_weights(with_bank.save(tmp_path / "lfb.pkl"), CLASSES, tmp_path / "lfb", None, aligned=False)
    import_weights(tmp_path / "lfb.pkl", CLASSES, tmp_path / "lfb", tmp_path / "baseline", aligned=False)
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
    predicted = actorlab.load(tmp_path / "model").predict(
        small_sample / "videos/train-00.mkv", boxes=prepared.dataset.boxes[:1]
    )
    assert (len(predicted), predicted.score[:14].sum()) == (80, pytest.approx(1))


@pytest.mark.slow
def test_hie_starts_from_alphaction(alphaction, prepared):
    theirs = read_torch_file(alphaction[2])
    parts = "action.backbone={kind: slowfast}", "action.interaction={blocks: PMPM, reach: 1, width: 32}"
    task, _ = action_task(
        prepared, *parts, "action.actor=roi", "action.scene=none", "action.hidden=[48, 48]", start=alphaction[2]
    )
    ours, ia = task.build_model().state_dict(), "roi_heads.action.feature_extractor.ia_structure"
    assert ours["interaction.blocks.M2.key_times"].equal(
        theirs[f"{ia}.M_block_2.temporal_position_k"][29:32].flatten(1)
    )
    assert ours["interaction.mixes.3"].softmax(0)[2].min() > 0.999
    assert ours["hidden.1.weight"].equal(theirs["roi_heads.action.feature_extractor.fc2.weight"])
    assert task.load(np.array([0]), [0]).inputs.inputs.clips[0].shape[1] == 4 + 1  # its slow frame travels with it
    with pytest.raises(UserError, match=r"need action\.backbone to have depth=50"):
        action_task(prepared, "action.backbone={kind: slowfast, depth: 101}", start=alphaction[2])


@pytest.mark.slow
def test_no_tensor_is_skipped_or_invented(alphaction, tmp_path):
    state = read_torch_file(alphaction[2])
    missing = {name: one for name, one in state.items() if name != "backbone.slow.res_nl2.res_1.btnk.conv2.bn.bias"}
    for changed, message in (
        (state | {"extra.weight": torch.ones(1)}, "extra"),
        (missing, r"2\.slow\.1\.b\.norm\.bias"),
    ):
        torch.save(changed, tmp_path / "file")
        with pytest.raises(UserError, match=message):
            import_weights(tmp_path / "file", CLASSES, tmp_path / "model", None, aligned=False)
    with pytest.raises(UserError, match="80 outputs, but the label map has 60"):
        import_weights(alphaction[2], CLASSES[:60], tmp_path / "model", None, aligned=False)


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
    assert list(read_torch_file(tmp_path / "file")) == ["w"]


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
