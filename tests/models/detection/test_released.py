"""Released weights, on random files in their layouts."""

import json
import re
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import pytest
import torch
from crowddet import CrowdDet, random_resnet
from tiny import detector_task
from torchvision.models.detection import fasterrcnn_resnet50_fpn

from actorlab.core.errors import UserError
from actorlab.models.detection.detector import DETECTOR_CARD, CrowdDetector, DetectorCard, read_detector
from actorlab.models.detection.rcnn.converters import convert_detector_checkpoint, load_pretrained
from actorlab.models.detection.rcnn.heads import pool_rois
from actorlab.models.detection.rcnn.network import CascadeRCNN
from actorlab.models.detection.rcnn.settings import NetworkSettings
from actorlab.models.weights import fetch_weights, read_state_dict, save_model

PICTURE = torch.randint(256, (1, 64, 128, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


def loaded(path, **changes):
    tensors, source = convert_detector_checkpoint(path)
    network = CascadeRCNN(NetworkSettings(**dict(source) | changes), download=False)
    load_pretrained(network, tensors, source, path)
    return network.eval()


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    """torchvision's own model, saved under the older names and in the older format that its released file has."""
    torch.manual_seed(0)
    few = {"rpn_pre_nms_top_n_test": 40, "rpn_post_nms_top_n_test": 40, "box_detections_per_img": 4000}
    size = {"min_size": 150, "max_size": 210}
    model = fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None, box_score_thresh=0, **few, **size).eval()
    model.rpn.head.cls_logits.weight.data *= 10
    model.roi_heads.box_predictor.cls_score.weight.data *= 10
    model.roi_heads.box_predictor.cls_score.bias.data[1] += 3
    random_resnet(model.backbone.body)
    for module in model.modules():
        module.eps = 0.0
    path = tmp_path_factory.mktemp("coco") / "coco.pth"
    state = {name: one for name, one in model.state_dict().items() if one.ndim}
    state = {re.sub(r"(_blocks\.\d|conv)(\.0)+\.", r"\1.", name): one for name, one in state.items()}
    torch.save(state, path, _use_new_zipfile_serialization=False)
    return model, path


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["baseline", "simple", "refine"])
def test_crowddets_weights_give_crowddets_boxes(kind, tmp_path):
    theirs = CrowdDet(kind)
    (ours,) = loaded(theirs.save(tmp_path / "rcnn.pth"), proposals=8, nms_iou=1).detect(PICTURE, 0)
    expected = theirs.predict(PICTURE[0], 8).flatten(0, 1)
    assert expected[:, 4].std() > 0.01
    torch.testing.assert_close(ours, expected[expected[:, 4].argsort(descending=True)], atol=1e-2, rtol=1e-4)


@pytest.mark.slow
@torch.no_grad()
def test_torchvisions_weights_give_torchvisions_people(coco):
    """The picture is padded, and its sides are then no multiples of the coarsest stride."""
    model, path = coco
    picture = torch.randint(256, (150, 210, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    (found,) = model([picture.permute(2, 0, 1) / 255])
    expected = torch.cat([found["boxes"], found["scores"][:, None]], dim=1)[found["labels"] == 1]
    assert len(expected) > 5 and expected[:, 4].std() > 0.01
    (ours,) = loaded(path, proposals=40).detect(picture[None], 0)
    torch.testing.assert_close(ours[:, 4], expected[:, 4], atol=1e-4, rtol=0)
    torch.testing.assert_close(ours, expected, atol=1e-2, rtol=0)
    assert read_detector(path)[1].pictures.max_long_side == 1333


@pytest.mark.slow
def test_a_member_that_starts_from_coco_pools_as_coco_does(coco, prepared, tmp_path):
    network = "detector.network=" + json.dumps(NetworkSettings(stages=1).model_dump(mode="json"))
    task, _ = detector_task(prepared, network, start=coco[1])
    task.save(task.build_model(), tmp_path / "member")
    settings = CrowdDetector.load(tmp_path / "member").network.settings
    assert (settings.torchvision_geometry, settings.other_classes) == (True, 89)


def test_a_detector_stored_by_version_0_1_keeps_its_pooling(tmp_path):
    settings = NetworkSettings(backbone="resnet10t", strides=(4,), anchor_sizes=(16,), channels=1, hidden=2)
    save_model(CascadeRCNN(settings, download=False), DetectorCard(network=settings), DETECTOR_CARD, tmp_path / "old")
    card = json.loads((tmp_path / "old" / DETECTOR_CARD).read_text())
    del card["network"]["torchvision_geometry"], card["network"]["other_classes"]
    (tmp_path / "old" / DETECTOR_CARD).write_text(json.dumps(card))
    columns = torch.arange(16.0).expand(1, 1, 16, 16)
    pooled = pool_rois(
        [columns], [torch.tensor([[8.0, 8, 36, 36]])], CrowdDetector.load(tmp_path / "old").network.settings
    )
    assert pooled[0, 0, 0].tolist() == [2, 3, 4, 5, 6, 7, 8]  # without the correction, each would be 0.5 more


@pytest.mark.slow
@torch.no_grad()
def test_a_cascade_of_sets_starts_by_saying_what_the_coco_model_says(coco):
    model, path = coco
    network = loaded(path, stages=3, instances=2, refine=True, anchor_ratios=(1, 2, 3))
    theirs = list(model.backbone(model.transform.normalize(PICTURE[0].permute(2, 0, 1) / 255)[None]).values())
    levels = network.pyramid(network.backbone(PICTURE))
    torch.testing.assert_close(levels, theirs, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(network.rpn.head(levels)[0][0], model.rpn.head(theirs)[0][0][:, [1, 2, 2]])

    boxes = [torch.tensor([[5.0, 5, 40, 60]])]
    pooled = pool_rois(levels[:4], boxes, network.settings)
    torch.testing.assert_close(
        pooled, model.roi_heads.box_roi_pool(dict(zip("0123", levels, strict=False)), boxes, [(64, 128)])
    )
    logits, deltas = model.roi_heads.box_predictor(model.roi_heads.box_head(pooled))
    for finer, head in enumerate(network.heads, 1):
        sets = head(pooled)[-1]
        expected = logits.softmax(1)[:, 1], deltas[:, 4:8]
        torch.testing.assert_close((sets.scores[:, 0], sets.deltas[:, 0] / finer), expected)
        assert sets.scores[0, 1] < 0.01


@pytest.mark.slow
def test_no_tensor_is_skipped(coco, tmp_path):
    with pytest.raises(UserError, match=r"do not fit .* are for backbone=resnet50"):
        loaded(coco[1], backbone="resnet101")
    with pytest.raises(UserError, match="crowddet_geometry to be False"):
        loaded(coco[1], crowddet_geometry=True, torchvision_geometry=False)
    state = read_state_dict(coco[1])
    voc = {name: one[: len(one) // 91 * 21] for name, one in state.items() if "box_predictor" in name}
    torch.save(state | voc, tmp_path / "voc.pth")
    with pytest.raises(UserError, match="21 classes, and does not say which is the person"):
        loaded(tmp_path / "voc.pth")
    torch.save(state | {"roi_heads.mask_head.weight": torch.ones(1)}, tmp_path / "more.pth")
    with pytest.raises(UserError, match=r"does not use, such as roi_heads\.mask_head"):
        loaded(tmp_path / "more.pth")
    del state["backbone.body.layer3.1.conv1.weight"]
    torch.save(state, tmp_path / "fewer.pth")
    with pytest.raises(UserError, match=r"layer3\.1\.conv1"):
        loaded(tmp_path / "fewer.pth")


def test_files_that_are_not_weights(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    for content, message in ((Trap(), "more than plain data"), ([1], "state dict"), ({"a": torch.ones(1)}, "neither")):
        torch.save(content, tmp_path / "file.pth")
        with pytest.raises(UserError, match=message):
            convert_detector_checkpoint(tmp_path / "file.pth")
        torch.save(content, tmp_path / "file.pth", _use_new_zipfile_serialization=False)
        with pytest.raises(UserError, match=r"state dict|neither"):
            convert_detector_checkpoint(tmp_path / "file.pth")
    assert not (tmp_path / "ran").exists()


def test_torchs_older_format_is_read_whole_or_refused(tmp_path):
    table, path = torch.arange(12.0).view(3, 4), tmp_path / "file.pth"
    state = torch.nn.BatchNorm1d(2).state_dict(keep_vars=True)
    state |= {
        "view": table[1:, ::2].T,
        "table": table,
        "half": table.half(),
        "mask": table > 4,
        "none": table[:0].int(),
    }
    torch.save({"model": state, "rate": torch.optim.SGD}, path, _use_new_zipfile_serialization=False)
    torch.testing.assert_close(read_state_dict(path), dict(state), rtol=0, atol=0)
    whole = path.read_bytes()
    for length in range(20, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match="truncated"):
            read_state_dict(path)


def test_a_download_is_kept_and_a_failure_says_where_to_put_the_file(tmp_path, monkeypatch):
    class Handler(SimpleHTTPRequestHandler):
        def send_header(self, name, value):
            super().send_header(name, "99" if name == "Content-Length" and "short" in self.path else value)

    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("whole.pth", "short.pth"):
        (tmp_path / name).write_text("weights")
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        fetch_weights(f"{site}/whole.pth", tmp_path)
        for name in ("short.pth", "absent.pth"):
            with pytest.raises(UserError, match=f"(?s)Cannot download {site}/{name}.*save it as .*cache.*{name}"):
                fetch_weights(f"{site}/{name}", tmp_path)
        server.shutdown()
    assert fetch_weights(f"{site}/whole.pth", tmp_path).read_text() == "weights"
    assert [path.name for path in (tmp_path / "cache").rglob("*.pth")] == ["whole.pth"]
