import shutil

import numpy as np
import pandas as pd
import pytest
from tiny import action_task, save_random_detector

import actorlab
from actorlab.components.action.saved import ActionModel
from actorlab.components.detection.ensemble import Ensemble, EnsembleCard, open_finder
from actorlab.components.detection.sources import true_people
from actorlab.components.inference.bundle import make_bundle
from actorlab.components.inference.tracks import link_tracks


@pytest.fixture(scope="module")
def bundle(prepared, tmp_path_factory):
    """An untrained model with an untrained detector, whose own folder is then removed."""
    folder = tmp_path_factory.mktemp("model")
    task, _ = action_task(prepared)
    task.card = task.card.model_copy(update={"classes": ("=1+1", *task.card.classes[1:])})
    task.save(task.build_model(), folder / "action")
    finders = {"detr": open_finder(save_random_detector(folder / "detr"), None)}
    make_bundle(
        folder / "action", Ensemble(EnsembleCard(members={"detr": {}}, threshold=0.5), finders), folder / "bundle"
    )
    shutil.rmtree(folder / "detr")
    return folder / "bundle"


def test_a_row_for_each_person_and_action(bundle, small_sample):
    predictions = actorlab.load(bundle).predict(small_sample / "videos/test-00.mkv", interval=2)
    assert list(predictions) == ["video", "seconds", "x1", "y1", "x2", "y2", "action", "score", "track"]
    assert predictions.groupby("seconds").size().to_dict() == {0: 21, 2: 21, 4: 21}
    assert predictions.score.between(0, 1, inclusive="neither").all()


def test_prediction_gives_the_scores_that_evaluation_does(bundle, small_sample, prepared):
    people = true_people(prepared.dataset).query("video == 'test-00'")
    predictions = actorlab.load(bundle).predict(small_sample / "videos/test-00.mkv", boxes=people)
    assert predictions.score.tolist() == ActionModel.load(bundle).chances(people, prepared.entries).ravel().tolist()


def test_nobody_in_the_video(bundle, small_sample, prepared):
    assert actorlab.load(bundle).predict(small_sample / "videos/test-00.mkv", boxes=prepared.dataset.boxes[:0]).empty


def test_names_stay_text_and_a_bad_file_costs_only_itself(command, bundle, small_sample, tmp_path):
    good = shutil.copy(small_sample / "videos/test-00.mkv", tmp_path / "@hall, east.mkv")
    (tmp_path / "bad.mp4").write_text("not a video")
    result = command("predict", bundle, tmp_path / "bad.mp4", good, "--out", tmp_path / "out")
    assert (result.code, "bad.mp4" in result.err) == (2, True)
    written = pd.read_csv(tmp_path / "out/predictions.csv")
    assert (len(written), set(written.video), written.action[0]) == (6 * 21, {"'@hall, east"}, "'=1+1")


def test_a_folder_that_is_no_model(tmp_path):
    with pytest.raises(actorlab.UserError, match="not an action model"):
        actorlab.load(tmp_path)


def test_tracks_follow_overlap_and_end_at_a_gap():
    lefts = [(0, 0.0), (0, 0.5), (1, 0.52), (1, 0.05), (1, 0.85), (3, 0.05)]
    people = pd.DataFrame([(t, x, 0, x + 0.1, 1) for t, x in lefts], columns=["seconds", "x1", "y1", "x2", "y2"])
    assert link_tracks(people, np.arange(4)).tolist() == [0, 1, 1, 0, 2, 3]
