from typing import get_args

import pytest
import torch
import transformers
from tiny import action_task, save_random_image_model

import actorlab
from actorlab.core.errors import UserError
from actorlab.models.action.backbones.build import KINDS, BackboneSettings, Kind, build_backbone, resolve_backbone_spec

OWN = {
    "__init__.py": "",
    "sizes.py": "STRIDE = 4",
    "mine.py": """
from torch import nn
from actorlab.backbone import Backbone
from .sizes import STRIDE

class Patches(Backbone):
    def __init__(self, frames, pretrained, width=8):
        super().__init__()
        self.conv = nn.Conv3d(3, width, (1, STRIDE, STRIDE), (1, STRIDE, STRIDE))
        self.width, self.stride, self.stages = width, STRIDE, [self.conv]

    def forward(self, clips):
        return self.conv(clips.permute(0, 4, 1, 2, 3) / 255).permute(0, 2, 3, 4, 1)
""",
}


def clips(frames=4, height=32, width=48):
    return torch.randint(
        256, (2, frames, height, width, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0)
    )


def built(root, frames=4, **fields):
    settings = BackboneSettings(**fields)
    torch.manual_seed(0)
    return build_backbone(settings, resolve_backbone_spec(settings, root), frames, root)


def normalised(clip):
    return ((clip / 255 - torch.tensor([0.5, 0.4, 0.3])) / 0.25).permute(0, 1, 4, 2, 3)


def test_every_kind_has_an_entry_that_names_real_settings():
    assert set(KINDS) == set(get_args(Kind))
    assert {key for kind in KINDS.values() for key in kind.settings} <= set(BackboneSettings.model_fields)


@pytest.mark.parametrize(
    ("fields", "frames", "times"),
    [
        ({"kind": "i3d", "non_local": True, "dilate": True}, 6, 3),
        ({"kind": "slowfast", "non_local": True}, 12, 3),
        ({"kind": "frames", "name": "test_convnext"}, 3, 3),
        ({"kind": "frames", "name": "test_vit"}, 1, 1),
    ],
)
def test_any_length_and_size(tmp_path, fields, frames, times):
    backbone = built(tmp_path, frames, pretrained=False, **fields)
    maps = backbone(clips(frames, 64, 96))
    assert maps.shape == (2, times, 64 // backbone.stride, 96 // backbone.stride, backbone.width)
    assert len(backbone.stages) > 3


@pytest.mark.parametrize("family", ["dinov2", "vit", "resnet", "swin", "mobilenet_v1"])
def test_transformers_image_models_keep_their_features(tmp_path, family):
    model = save_random_image_model(tmp_path / "model", family)
    backbone = built(tmp_path, kind="frames", name="model").eval()
    maps, theirs = backbone(clips(1, 32, 32))[:, 0], model(normalised(clips(1, 32, 32))[:, 0]).last_hidden_state
    if family in ("dinov2", "vit"):
        theirs = torch.cat([theirs[:, 1:], theirs[:, :1].expand(-1, 16, -1)], dim=2)
    torch.testing.assert_close(
        maps.flatten(1, 2), theirs.flatten(2).mT if theirs.ndim == 4 else theirs, atol=1e-4, rtol=0
    )
    assert backbone.stride == (32 if family == "mobilenet_v1" else 8)
    assert backbone(clips(3, 5 * backbone.stride, 7 * backbone.stride)).shape == (2, 3, 5, 7, backbone.width)


def test_a_deep_resnet_has_five_stages(tmp_path):
    assert len(built(tmp_path, kind="frames", name="resnet101", pretrained=False).stages) == 5


def test_videomae_matches_transformers_and_takes_other_sizes(tmp_path):
    model = save_random_image_model(tmp_path / "model", "videomae")
    backbone = built(tmp_path, kind="videomae", name="model").eval()
    ours, theirs = backbone(clips(4, 32, 32)), model(normalised(clips(4, 32, 32))).last_hidden_state
    torch.testing.assert_close(ours.flatten(1, 3), theirs, atol=1e-4, rtol=0)
    assert backbone(clips(6, 24, 48)).shape == (2, 3, 3, 6, 16)

    transformers.VideoMAEForVideoClassification(
        transformers.VideoMAEConfig(**model.config.to_dict() | {"use_mean_pooling": True})
    ).save_pretrained(tmp_path / "model")
    assert built(tmp_path, kind="videomae", name="model")(clips()).isfinite().all()


def test_a_saved_model_needs_no_hub(prepared, small_sample, tmp_path):
    save_random_image_model(tmp_path / "hub", "dinov2")
    task, _ = action_task(
        prepared, "action.backbone={kind: frames, name: hub}", "action.temporal=motion", root=tmp_path
    )
    task.save(task.build_model(), tmp_path / "model")
    (tmp_path / "hub").rename(tmp_path / "gone")
    predicted = actorlab.load(tmp_path / "model").predict(
        small_sample / "videos/test-00.mkv", boxes=prepared.dataset.boxes[:2]
    )
    assert predicted.score.between(0, 1).sum() == 14


def test_checkpointing_changes_memory_and_not_gradients(tmp_path):
    def step(checkpointing):
        backbone, saved = built(tmp_path, name="resnet10t", pretrained=False, checkpointing=checkpointing), []
        with torch.autograd.graph.saved_tensors_hooks(lambda one: saved.append(one.numel()) or one, lambda one: one):
            loss = backbone(clips()).square().sum()
        return torch.autograd.grad(loss, list(backbone.parameters())), sum(saved)

    (plain, plain_size), (recomputed, size) = step(False), step(True)
    torch.testing.assert_close(plain, recomputed)
    assert size < plain_size / 4


def test_rates_fall_by_stage_and_frozen_stages_take_their_embeddings(prepared, tmp_path):
    save_random_image_model(tmp_path / "hub", "vit")
    backbone = "action.backbone={kind: frames, name: hub, layer_decay: 0.5, frozen_stages: 1}"
    task, _ = action_task(prepared, backbone, "action.backbone_lr=0.1", root=tmp_path)
    rates = [task.lr_scale(name) * one.requires_grad for name, one in task.build_model().named_parameters()]
    assert list(dict.fromkeys(rates)) == [0, 0.05, 0.1, 1]


def test_a_custom_backbone_is_saved_with_the_model_and_runs_only_if_trusted(prepared, small_sample, tmp_path):
    (tmp_path / "nets").mkdir()
    for name, text in OWN.items():
        (tmp_path / "nets" / name).write_text(text)
    own = "action.backbone={kind: custom, name: 'nets.mine:Patches', options: {width: 6}}"
    task, _ = action_task(prepared, own, root=tmp_path)
    task.save(task.build_model(), tmp_path / "model")

    (tmp_path / "nets/sizes.py").write_text("STRIDE = 8")
    assert action_task(prepared, own, root=tmp_path)[0].build_model().encoder.backbone.stride == 8
    with pytest.raises(UserError, match="--trust-code"):
        actorlab.load(tmp_path / "model")
    predictor = actorlab.load(tmp_path / "model", trust_code=True)
    assert len(predictor.predict(small_sample / "videos/test-00.mkv", boxes=prepared.dataset.boxes[:1])) == 7


@pytest.mark.parametrize(
    ("backbone", "message"),
    [
        ("{kind: custom, name: nets}", "module:Class"),
        ("{kind: custom, name: 'absent:Net'}", "Cannot import the backbone"),
        ("{kind: custom, name: 'collections:OrderedDict'}", "must be an actorlab.backbone.Backbone"),
        ("{kind: i3d, name: resnet18}", "does not read `name`"),
        ("{name: resnet18, pretrained: false, frozen_stages: 6}", "has 5 stages"),
    ],
)
def test_mistakes(prepared, backbone, message):
    with pytest.raises(UserError, match=message):
        action_task(prepared, f"action.backbone={backbone}")
