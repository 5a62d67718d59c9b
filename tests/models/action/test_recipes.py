"""Every recipe trains, saves, loads and predicts: from random weights, on tiny clips."""

import pytest
from tiny import action_task, fit, joined_backbone, with_bank

import actorlab
from actorlab.models.detection.sources import ground_truth_boxes
from actorlab.pipeline.scaffold import recipe_names

SMALL = (
    *(
        "action.start_from=null",
        "action.backbone.pretrained=false",
        "train.precision=auto",
        "clip.flip_swaps=[[walk left, walk right]]",
    ),
    *("clip.frames=8", "clip.size=[32, 48]", "clip.test_size=32", "train.every=1", "train.loaders=2"),
    *("train.steps=2", "train.batch=2", "train.validation_keyframes=1", "train.warmup_steps=0"),
)


@pytest.mark.slow
@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("recipe", recipe_names())
def test_a_recipe(recipe, prepared, small_sample, tmp_path):
    overrides = list(SMALL)
    if recipe == "default" or recipe.endswith("-cpu"):
        overrides += [
            joined_backbone(tmp_path),
            "action.backbone.frozen_stages=all",
            "clip.frames=4",
            "action.phrases={}",
        ]
    small = type(prepared)(
        prepared.dataset.at_keyframes(prepared.dataset.keyframes.groupby("video").head(1)), prepared.entries
    )
    inputs = {"recipe": recipe, "proposals": ground_truth_boxes(small.dataset)}
    if recipe == "crcnn-ava":
        fit(*action_task(small, *overrides, "action.bank={}", "action.scene=none", **inputs), tmp_path / "first")
        model = with_bank(small, tmp_path / "first/model", tmp_path, *overrides, **inputs)
    else:
        model = fit(*action_task(small, *overrides, **inputs), tmp_path)
    is_trained = [name not in model.card.untrained_classes for name in model.card.outputs]
    assert (model.network.classifier.bias != 0).tolist() == is_trained
    predicted = actorlab.load(tmp_path / "model").predict(
        small_sample / "videos/test-00.mkv", boxes=prepared.dataset.boxes[:6]
    )
    assert predicted.score.between(0, 1, inclusive="neither").sum() == 6 * 7
