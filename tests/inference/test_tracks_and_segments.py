import numpy as np
import pandas as pd
import pytest

from actorlab.inference.predictions import KeyframePrediction, Tracker, find_segments


def linked(*lefts, interval=1):
    """People are 0.05 wide and 0.2 high."""
    tracker = Tracker(aspect=1)
    boxes = (np.array([[x, 0.4, x + 0.05, 0.6] for x in now]).reshape(-1, 4) for now in lefts)
    return [tracker.link(n * interval, now).tolist() for n, now in enumerate(boxes)]


def test_walkers_whose_boxes_never_overlap_keep_their_tracks_as_they_pass():
    assert linked([0.1, 0.9], [0.75, 0.25], [0.4, 0.6], [0.45, 0.55], [0.3, 0.7]) == [
        [0, 1],
        [1, 0],
        [0, 1],
        [1, 0],
        [1, 0],
    ]


def test_a_track_outlasts_a_short_gap_but_not_a_long_one_or_a_leap():
    assert linked([0.1], [], [0.1], [], [], [], [0.1], [0.9]) == [[0], [], [0], [], [], [], [1], [2]]


@pytest.mark.parametrize(("every", "least"), [(1, 0.99), (7, 0.9)])
def test_real_pedestrians(shared, every, least):
    """PETS 2009 was filmed at 7 frames a second. A link is right if it joins two boxes of one person."""
    rows = pd.read_csv(shared / "data/pets2009/gt.txt", header=None).iloc[:, :6].set_axis([*"fpxywh"], axis=1)
    rows, tracker = rows[rows.f % every == 0].sort_values("f"), Tracker(768 / 576)
    corners = rows.assign(w=rows.x + rows.w, h=rows.y + rows.h)[[*"xywh"]] / [768, 576, 768, 576]
    tracks = [tracker.link(frame / 7, boxes.to_numpy()) for frame, boxes in corners.groupby(rows.f)]
    rows = rows.assign(track=np.concatenate(tracks))
    assert (rows.groupby("p").track.diff().dropna() == 0).mean() > least


def test_a_segment_is_an_unbroken_run_of_one_track_and_action():
    def prediction(seconds, tracks, scores):
        scores = np.array(scores)
        return KeyframePrediction(
            seconds, seconds - 0.5, seconds + 0.5, (0, 0), None, np.array(tracks), scores, scores > 0.5
        )

    predictions = [
        prediction(1, [7, 8], [[0.6, 0], [0, 0.9]]),
        prediction(2, [8, 7], [[0, 0.1], [0.8, 0]]),
        prediction(3, [8], [[0, 0.7]]),
        prediction(9, [8], [[0, 0.6]]),
    ]
    assert list(find_segments(predictions, ["sit", "run"])) == [
        (8, "run", 0.5, 1.5, 0.9),
        (7, "sit", 0.5, 2.5, 0.7),
        (8, "run", 2.5, 3.5, 0.7),
        (8, "run", 8.5, 9.5, 0.6),
    ]
