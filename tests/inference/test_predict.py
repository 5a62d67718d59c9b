"""Prediction from Python."""

import json
import random
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from painted import write_video
from PIL import Image
from tiny import save_random_action_model

import actorlab
from actorlab.data.sample import CLASSES
from actorlab.data.tables import BOX
from actorlab.inference.bundle import make_bundle
from actorlab.inference.predictions import PREDICTION_COLUMNS
from actorlab.models.action.evaluator import ActionEvaluator
from actorlab.models.action.model import ActionModel
from actorlab.models.action.rescoring import Rescorer, RescoreSettings
from actorlab.models.detection.sources import ground_truth_boxes
from actorlab.video.media import Media
from actorlab.video.store import StoreSettings, ingest


def test_a_row_for_each_person_and_action(bundle, small_sample):
    predictions = actorlab.load(bundle).predict(small_sample / "videos/test-00.mkv", interval=2)
    assert list(predictions) == ["video", "seconds", "x1", "y1", "x2", "y2", "action", "score", "track"]
    assert predictions.groupby("seconds").size().to_dict() == {0: 21, 2: 21, 4: 21}
    assert predictions.score.between(0, 1, inclusive="neither").all()


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    """Stored, with people who come and go on keyframes that lie unevenly, and a long while with nobody."""
    folder, rng = tmp_path_factory.mktemp("long"), random.Random(0)
    ingest(Media(write_video(folder / "long.mp4", 250, rate=4, size=(64, 48))), folder / "entry", StoreSettings())
    times = [round(0.35 * n + rng.uniform(0, 0.1), 3) for n in range(175)]
    corners = [
        (seconds, rng.uniform(0, 0.6), rng.uniform(0, 0.6)) for seconds in times for _ in range(rng.randrange(3))
    ]
    rows = [(seconds, x, y, x + 0.3, y + 0.4) for seconds, x, y in corners if not 20 < seconds < 36]
    return folder / "entry", times, pd.DataFrame(rows, columns=["seconds", *BOX])


@pytest.mark.parametrize(
    "parts",
    [
        ["action.scene=none", "action.backbone.frozen_stages=all"],
        ["action.scene=none", "action.actor=roi"],
        ["action.scene=transformer", "action.actor=roi", "clip.test_flip=true"],
        ["action.interaction={blocks: PMPM, reach: 2, width: 16}", "action.temporal=motion"],
        ["action.bank={block: attention, seconds: 5, width: 16}", "clip.stride=3"],
    ],
)
def test_streaming_gives_the_scores_of_the_whole_video_at_once(prepared, long_video, tmp_path, parts):
    entry, times, people = long_video
    model = save_random_action_model(prepared, tmp_path / "model", *parts)
    whole = ActionModel.load(model).probabilities(people.assign(video="long", score=1.0), {"long": entry})
    streamed = actorlab.load(model).predict(entry, boxes=people, keyframes=times)
    assert whole.std(axis=0).min() > 1e-3
    assert streamed.score.to_numpy() == pytest.approx(whole.ravel(), abs=1e-6)


def test_from_the_store_it_gives_the_rescored_scores_of_evaluation(prepared, tmp_path):
    Image.fromarray(np.array([[255, 0]], np.uint8)).save(tmp_path / "left.png")
    rules = {
        "places": [{"action": "jump", "mask": "left.png", "strength": 3}],
        "company": [{"together": "keep company", "alone": "stand", "strength": 0.5}],
    }
    rescorer = Rescorer(RescoreSettings(**rules), list(CLASSES), tmp_path)
    model, truth = save_random_action_model(prepared, tmp_path / "model"), prepared.dataset.of_videos(["test-00"])
    make_bundle(model, None, tmp_path / "bundle", rescorer)
    evaluator = ActionEvaluator(truth, truth.classes, "ava", CLASSES, ground_truth_boxes(truth), prepared.entries)
    probabilities = evaluator.probabilities(ActionModel.load(model))
    predicted = actorlab.load(tmp_path / "bundle").predict(prepared.entries["test-00"], boxes=truth.boxes)
    assert (
        predicted.score.tolist()
        == evaluator.predictions(probabilities, rescorer)[0].actions.ravel().tolist()
        != probabilities.ravel().tolist()
    )


def test_a_video_with_nobody_in_it(bundle, small_sample, tmp_path):
    card = shutil.copytree(bundle, tmp_path / "strict") / "detector/ensemble.json"
    card.write_text(json.dumps(json.loads(card.read_text()) | {"threshold": 0.9999}))
    model, video = actorlab.load(tmp_path / "strict"), small_sample / "videos/test-00.mkv"
    assert (list(model.predict(video)), len(model.predict(video)), len(model.segments(video))) == (
        PREDICTION_COLUMNS,
        0,
        0,
    )
    assert [prediction.seconds for prediction in model.stream(video)] == [0, 1, 2, 3, 4, 5]


def test_a_video_shorter_than_a_clip(bundle, tmp_path):
    segments = actorlab.load(bundle).segments(write_video(tmp_path / "one.mp4", 1))
    assert (len(segments), set(segments.start), set(segments.end)) == (3 * 2, {0}, {0.04})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"interval": 0}, "at least 0.01"),
        ({"keyframes": [1, 60]}, "lasts 6 s, but has keyframes until 60 s"),
        ({"keyframes": [np.nan]}, "a number of seconds"),
        ({"boxes": pd.DataFrame({"seconds": [1]})}, "lack the columns"),
        ({"boxes": pd.DataFrame([(1, 10, 20, 50, 90)], columns=["seconds", *BOX])}, "not in fractions.*10, 20, 50, 90"),
        ({"boxes": pd.DataFrame([(1, 0.5, 0.5, 0.2, 0.3)], columns=["seconds", *BOX])}, "empty, inverted"),
        ({"boxes": pd.DataFrame([(1, 0.1, None, "wide", 0.3)], columns=["seconds", *BOX])}, "not a number"),
    ],
)
def test_bad_arguments(bundle, small_sample, arguments, message):
    with pytest.raises(actorlab.UserError, match=message):
        actorlab.load(bundle).predict(small_sample / "videos/test-00.mkv", **arguments)


def test_of_exclusive_actions_only_the_best_is_done(prepared, tmp_path):
    model = actorlab.load(save_random_action_model(prepared, tmp_path / "model", "action.exclusive=[jump, stand]"))
    scores = np.array([[0.9, 0.1, 0.6, 0.7, 0.6, 0, 0], [0, 0, 0.4, 0.3, 0, 0, 0]])
    assert model.bundle.decide(scores).tolist() == [[True, False, False, True, True, False, False], [False] * 7]


def test_a_folder_that_is_no_model(tmp_path):
    with pytest.raises(actorlab.UserError, match="not an action model"):
        actorlab.load(tmp_path)


@pytest.mark.slow
def test_a_folder_predicts_without_the_training_libraries(bundle, small_sample, tmp_path):
    program = """
import sys, actorlab
from actorlab.cli.predict import predict
assert len(actorlab.load(sys.argv[1]).predict(sys.argv[2]))
predict(sys.argv[1], [sys.argv[2]], sys.argv[3], render=True)
print(sorted({"ray", "deepspeed", "dvc", "mlflow", "onnx", "torch"} & sys.modules.keys()))
"""
    command = [sys.executable, "-c", program, bundle, small_sample / "videos/test-00.mkv", tmp_path]
    assert subprocess.check_output(command, text=True).endswith("['torch']\n")
