from itertools import groupby
from typing import get_args

import numpy as np
import pytest
import torch
import transformers
from tiny import action_task, joined_backbone, save_random_image_model

import actorlab
from actorlab.backbone import Backbone
from actorlab.core.errors import UserError
from actorlab.models.action.backbones.build import KINDS, BackboneSettings, Kind, build_backbone, resolve_backbone_spec
from actorlab.models.action.batches import CropInputs
from actorlab.models.action.heads.layers import AttentivePooling
from actorlab.models.action.model import ActionModel
from actorlab.models.action.network import ActionSettings, Encoder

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


def test_xclip_matches_transformers_and_takes_other_sizes(tmp_path):
    model = save_random_image_model(tmp_path / "model", "xclip")
    backbone, pixels = built(tmp_path, kind="xclip", name="model").eval(), normalised(clips(4, 32, 32))
    patches, frames, embedding = backbone(clips(4, 32, 32)).flatten(2, 3).split([16, 16, 8], dim=3)
    theirs = model(input_ids=torch.tensor([[256]]), pixel_values=pixels)
    tokens = model.vision_model.post_layernorm(theirs.vision_model_output.last_hidden_state).unflatten(0, (2, 4))
    torch.testing.assert_close(torch.cat([frames[:, :, -1:], patches], dim=2), tokens, atol=1e-4, rtol=0)
    torch.testing.assert_close(embedding[:, 3, 5] / 8**0.5, theirs.video_embeds, atol=1e-4, rtol=0)
    assert backbone(clips(4, 20, 48)).shape == (2, 4, 3, 6, backbone.width)
    assert not [name for name in backbone.state_dict() if "text" in name or "prompts" in name]


def test_siglip_matches_transformers_and_takes_other_sizes(tmp_path):
    model = save_random_image_model(tmp_path / "model", "siglip")
    backbone, pixels = built(tmp_path, kind="siglip", name="model").eval(), normalised(clips(1, 32, 32))[:, 0]
    patches, embedding = backbone(clips(1, 32, 32)).flatten(1, 3).chunk(2, dim=2)
    theirs = model(input_ids=torch.tensor([[256]]), pixel_values=pixels)
    torch.testing.assert_close(patches, theirs.vision_model_output.last_hidden_state, atol=1e-4, rtol=0)
    torch.testing.assert_close(embedding[:, 5] / 4, theirs.image_embeds, atol=1e-4, rtol=0)
    assert backbone(clips(3, 20, 48)).shape == (2, 3, 3, 6, backbone.width)


@pytest.mark.parametrize("side", [32, 48])
def test_vjepa2_matches_transformers_configured_for_that_size(tmp_path, side):
    save_random_image_model(tmp_path / "model", "vjepa2")
    model = transformers.AutoModel.from_pretrained(tmp_path / "model", crop_size=side)
    for layer in model.encoder.layer:  # so that positions matter
        layer.attention.query.weight.data *= 300
    model.save_pretrained(tmp_path / "model")
    transformers.AutoConfig.from_pretrained(tmp_path / "model", crop_size=32).save_pretrained(tmp_path / "model")
    backbone = built(tmp_path, 6, kind="vjepa2", name="model").eval()
    theirs = model.get_vision_features(normalised(clips(6, side, side)))
    torch.testing.assert_close(backbone(clips(6, side, side)).flatten(1, 3), theirs, atol=1e-4, rtol=0)
    assert backbone(clips(6, 20, 48)).shape == (2, 3, 3, 6, 24)


def test_a_joined_backbone_keeps_each_members_features_whatever_their_order(tmp_path):
    save_random_image_model(tmp_path / "fine", "vit")
    fine = {"kind": "frames", "name": "fine"}
    coarse = {"kind": "frames", "name": "test_convnext", "frames": 2}
    forwards, backwards = ({"a": fine, "b": coarse}, {"b": coarse, "a": fine})
    joined, same = (built(tmp_path, kind="joined", members=one, pretrained=False) for one in (forwards, backwards))
    pixels, first, second = clips(4, 64, 96), *joined.eval().members.values()
    maps = joined(pixels)
    assert (maps.shape, joined.stride) == ((2, 4, 2, 3, first.width + second.width), 32)
    torch.testing.assert_close(maps, same.eval()(pixels))
    torch.testing.assert_close(maps[..., : first.width].mean((2, 3)), first(pixels).mean((2, 3)))
    torch.testing.assert_close(maps[:, ::2, ..., first.width :], second(pixels[:, [1, 3]]))


def test_each_member_has_its_own_frozen_stages_and_rates(prepared, tmp_path):
    decay = "action.backbone.layer_decay=0.5", "action.backbone.frozen_stages=1", "action.backbone_lr=0.1"
    task, _ = action_task(prepared, joined_backbone(tmp_path), *decay)
    rates = [task.lr_scale(name) * one.requires_grad for name, one in task.build_model().named_parameters()]
    assert [rate for rate, _ in groupby(rates)] == [0, 0.05, 0.1, 0, 0.05, 0.1, 1]


def test_lora_trains_adapters_alone_and_is_saved_merged(prepared, tmp_path):
    lora = "action.backbone.lora_rank=2", "action.backbone.frozen_stages=1"
    task, _ = action_task(prepared, joined_backbone(tmp_path), *lora, "action.temporal=attention")
    network, batch = task.build_model().eval(), task.load(np.arange(4), [0]).inputs
    before, trained = network(batch)[1], {name: one for name, one in network.named_parameters() if one.requires_grad}
    assert {("lora_" in name, ".layers.0." in name) for name in trained if name.startswith("encoder")} == {
        (True, False)
    }
    for parameter in trained.values():
        parameter.data += 0.3 * torch.randn_like(parameter)
    task.save(network, tmp_path / "model")
    merged = ActionModel.load(tmp_path / "model").network
    assert not [name for name in merged.state_dict() if "lora" in name or "base_layer" in name]
    torch.testing.assert_close(merged(batch), network(batch), atol=1e-4, rtol=0)
    assert (merged(batch)[1] - before).abs().max() > 0.1


def test_moments_tell_where_a_feature_lies():
    class Pixels(Backbone):
        width, stride, stages = 3, 1, ()

        def forward(self, clips):
            return clips.float()

    dot = torch.zeros(1, 2, 4, 8, 3, dtype=torch.uint8)
    dot[0, 0, 0, 7, 0] = dot[0, 1, 2, 0, 0] = 32
    actors, _ = Encoder(Pixels(), ActionSettings(moments=True, temporal="motion"))(CropInputs(dot), 1)
    assert actors[0, :, ::3].tolist() == [[1, 7 / 8, -3 / 4], [1, -7 / 8, 1 / 4]]


def test_attentive_pooling_starts_as_the_mean_and_can_pick_one_token():
    pooling, tokens = AttentivePooling(32), torch.randn(3, 10, 32, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(pooling(tokens), tokens.mean(1))
    tokens[:, 7, 0], pooling.queries.data[:, 0] = 20, 10
    torch.testing.assert_close(pooling(tokens), tokens[:, 7])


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
        ("{kind: joined}", "needs `members`"),
        ("{kind: joined, members: {a: {name: test_vit, frames: 9}}}", "reads 9 frames, but clip.frames is 4"),
        ("{name: resnet18, pretrained: false, lora_rank: 4}", "needs a transformer"),
        ("{lora_rank: 4, frozen_stages: all}", "frozen_stages cannot be `all`"),
        ("{kind: i3d, name: resnet18}", "does not read `name`"),
        ("{name: resnet18, pretrained: false, frozen_stages: 6}", "has 5 stages"),
    ],
)
def test_mistakes(prepared, backbone, message):
    with pytest.raises(UserError, match=message):
        action_task(prepared, f"action.backbone={backbone}")
