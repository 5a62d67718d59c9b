"""Every recipe trains, saves, loads and predicts: from random weights, on tiny clips."""

import pytest
from tiny import action_task, fit, save_random_image_model, with_bank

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
    if recipe.endswith("-cpu"):
        save_random_image_model(tmp_path / "dinov2", "dinov2")
        overrides.append(f"action.backbone.name={tmp_path / 'dinov2'}")
    small = type(prepared)(
        prepared.dataset.at_keyframes(prepared.dataset.keyframes.groupby("video").head(1)), prepared.entries
    )
    inputs = {"recipe": recipe, "proposals": ground_truth_boxes(small.dataset)}
    if recipe == "crcnn-ava":
        fit(*action_task(small, *overrides, "action.bank={}", "action.scene=none", **inputs), tmp_path / "first")
        model = with_bank(small, tmp_path / "first/model", tmp_path, *overrides, **inputs)
    else:
        model = fit(*action_task(small, *overrides, **inputs), tmp_path)
    assert model.network.classifier.bias.abs().min() > 0
    predicted = actorlab.load(tmp_path / "model").predict(
        small_sample / "videos/test-00.mkv", boxes=prepared.dataset.boxes[:6]
    )
    assert predicted.score.between(0, 1, inclusive="neither").sum() == 6 * 7
