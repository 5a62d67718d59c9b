"""Released weights, on random files in their layouts."""

import re
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from threading import Thread

import pytest
import torch
from crowddet import CrowdDet, lively_resnet
from torchvision.models.detection import fasterrcnn_resnet50_fpn

from actorlab.components.detection.rcnn.heads import pool
from actorlab.components.detection.rcnn.network import CascadeRCNN
from actorlab.components.detection.rcnn.released import read_released, start_from
from actorlab.components.detection.rcnn.settings import NetworkSettings
from actorlab.components.errors import UserError
from actorlab.components.weights import fetch

PICTURE = torch.randint(256, (1, 64, 128, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)


def loaded(path, **changes):
    tensors, source = read_released(path)
    network = CascadeRCNN(NetworkSettings(**dict(source) | changes), download=False)
    start_from(network, tensors, source, path)
    return network.eval()


@pytest.fixture(scope="module")
def coco(tmp_path_factory):
    """torchvision's own model, saved under the older names that its released file has."""
    torch.manual_seed(0)
    model = fasterrcnn_resnet50_fpn(weights=None, weights_backbone=None).eval()
    lively_resnet(model.backbone.body)
    for module in model.modules():
        module.eps = 0.0
    path = tmp_path_factory.mktemp("coco") / "coco.pth"
    state = {name: one for name, one in model.state_dict().items() if one.ndim}
    torch.save({re.sub(r"(_blocks\.\d|conv)(\.0)+\.", r"\1.", name): one for name, one in state.items()}, path)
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
def test_a_cascade_of_sets_starts_by_saying_what_the_coco_model_says(coco):
    model, path = coco
    network = loaded(path, stages=3, instances=2, refine=True, anchor_ratios=(1, 2, 3))
    theirs = list(model.backbone(model.transform.normalize(PICTURE[0].permute(2, 0, 1) / 255)[None]).values())
    levels = network.pyramid(network.backbone(PICTURE))
    torch.testing.assert_close(levels, theirs, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(network.rpn.head(levels)[0][0], model.rpn.head(theirs)[0][0][:, [1, 2, 2]])

    pooled = pool(levels[:4], [torch.tensor([[5.0, 5, 40, 60]])], network.settings)
    logits, deltas = model.roi_heads.box_predictor(model.roi_heads.box_head(pooled))
    for finer, head in enumerate(network.heads, 1):
        sets = head(pooled)[-1]
        torch.testing.assert_close((sets.logits[:, 0], sets.deltas[:, 0] / finer), (logits[:, :2], deltas[:, 4:8]))
        assert sets.scores[0, 1] < 0.01


@pytest.mark.slow
def test_no_tensor_is_skipped(coco, tmp_path):
    with pytest.raises(UserError, match=r"do not fit .* are for backbone=resnet50"):
        loaded(coco[1], backbone="resnet101")
    with pytest.raises(UserError, match="crowddet_geometry to be False"):
        loaded(coco[1], crowddet_geometry=True)
    state = torch.load(coco[1])
    torch.save(state | {"roi_heads.mask_head.weight": torch.ones(1)}, tmp_path / "more.pth")
    with pytest.raises(UserError, match=r"no place for, such as roi_heads\.mask_head"):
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
            read_released(tmp_path / "file.pth")
    assert not (tmp_path / "ran").exists()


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
        fetch(f"{site}/whole.pth", tmp_path)
        for name in ("short.pth", "absent.pth"):
            with pytest.raises(UserError, match=f"(?s)Cannot download {site}/{name}.*save it as .*cache.*{name}"):
                fetch(f"{site}/{name}", tmp_path)
        server.shutdown()
    assert fetch(f"{site}/whole.pth", tmp_path).read_text() == "weights"
    assert [path.name for path in (tmp_path / "cache").rglob("*.pth")] == ["whole.pth"]
