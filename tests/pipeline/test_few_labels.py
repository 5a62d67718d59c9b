"""From the names of some actions to a trained model, through the commands."""

import pandas as pd
import pytest
from tiny import joined_backbone

import actorlab
from actorlab.data.reading.documents import load_pickle
from actorlab.data.tables import BOX

pytestmark = pytest.mark.slow


def test_a_zero_shot_model_is_used_like_any_other_and_a_training_starts_from_it(new_workspace):
    shell = new_workspace()
    tiny = joined_backbone(shell.root / "data/external"), "action.backbone.frozen_stages=all", "action.zero_shot=true"
    words = "walk left,walk right,jump,stand,stargaze,keep company,wave,falling"
    shell("actorlab", "zero-shot", "--params", "params.yaml", "--actions", words, "--out", "runs/words", *tiny)
    assert "Frame-mAP" in shell("actorlab", "evaluate", "model=runs/words")
    shell("actorlab", "register", "model=runs/words")

    context = "action.bank={block: average, width: 16}", "action.interaction={blocks: PM, reach: 1, width: 16}"
    printed = shell("actorlab", "run", *tiny, *context, "action.start_from=models:/action/1")
    assert "falling will be scored by description" in printed
    assert "stargaze" in shell("actorlab", "compare", "models:/action/1", "models:/action/2")

    shell("mv", "data/external", "gone")
    scores = []
    for version in (1, 2):
        out = shell.root / f"runs/found-{version}"
        video = "data/videos/test-00.mkv"
        shell("actorlab", "predict", f"models:/action/{version}", video, "--boxes", "data", "--out", out)
        scores.append(pd.read_csv(out / "predictions.csv").groupby("action").score.mean())
    assert scores[1]["falling"] == pytest.approx(scores[0]["falling"], rel=0.05)  # one of them may be in bf16
    assert scores[1]["stand"] != pytest.approx(scores[0]["stand"], rel=0.05)


def test_the_real_weights_find_the_named_actions_and_pass_over_others(command, shared, tmp_path):
    """The clips are from the training videos of JHMDB's first split."""
    assert (
        command("zero-shot", "--actions", "playing golf,doing pull ups,falling", "--out", tmp_path / "words").code == 0
    )
    predictor, found = actorlab.load(tmp_path / "words"), {}
    labels = load_pickle(shared / "data/jhmdb/JHMDB-GT.pkl")
    for action in ("golf", "pullup", "walk", "brush_hair", "sit"):
        video = min(name for name in labels["train_videos"][0] if name.startswith(f"{action}/"))
        ((tube,),) = labels["gttubes"][video].values()
        boxes = pd.DataFrame([tube[10, 1:] / (320, 240, 320, 240)], columns=BOX).assign(seconds=10 / 30)
        predicted = predictor.predict(shared / f"data/jhmdb/videos/{video}.mp4", boxes=boxes)
        found[action] = predicted.action[predicted.score > 0.5].tolist()
    assert found == {"golf": ["playing golf"], "pullup": ["doing pull ups"], "walk": [], "brush_hair": [], "sit": []}
