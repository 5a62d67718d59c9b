from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from answered import CLASSES, answers_of, made_up_truth
from hypothesis import given, settings
from hypothesis import strategies as st

from actorlab.evaluation.comparison import Bootstrap
from actorlab.evaluation.error_analysis import ErrorAnalysis
from actorlab.evaluation.predictions import Predictions
from actorlab.evaluation.protocols import best_threshold


def with_copies(predictions, counts):
    """Each video as often as `counts` says, under new names."""

    def rows(table):
        times = table.video.map(dict(zip(predictions.truth.videos.video, counts, strict=True))).to_numpy()
        places = np.repeat(np.arange(len(table)), times)
        copies = table.iloc[places].reset_index(drop=True)
        return copies.assign(video=copies.video + "-" + copies.groupby(places).cumcount().astype(str)), places

    tables = {name: rows(getattr(predictions.truth, name))[0] for name in ("videos", "keyframes", "boxes")}
    people, places = rows(predictions.people)
    return Predictions(replace(predictions.truth, **tables), people, predictions.actions[places], predictions.protocol)


@settings(max_examples=12)
@given(
    st.lists(st.integers(0, 3), min_size=4, max_size=4).filter(any),
    st.sampled_from(["hie", "jhmdb"]),
    st.integers(0, 99),
)
def test_a_weighting_scores_as_that_many_copies_of_each_video_do(counts, protocol, seed):
    if protocol == "jhmdb":  # its trapezoids depend on the order of equal scores, which copies have
        counts = np.minimum(counts, 1)
    rng = np.random.default_rng(seed)
    predictions = answers_of(made_up_truth(rng, 4, 5), rng, 1, protocol)
    reweighted = predictions.matches.reweighted(np.array(counts, float)[:, None]).iloc[0].dropna()
    assert reweighted.to_dict() == pytest.approx(with_copies(predictions, counts).metrics.per_class)


def test_each_video_scores_as_it_would_alone():
    rng = np.random.default_rng(0)
    predictions = answers_of(made_up_truth(rng, 3, 3), rng, 0.5)
    alone = [with_copies(predictions, counts).metrics.map for counts in np.eye(3, dtype=int)]
    assert predictions.matches.by_video().tolist() == pytest.approx(alone)


@given(st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1, max_size=12), st.integers(0, 3))
def test_no_threshold_has_a_better_f1(rows, unfound):
    scores, is_tp = map(np.array, zip(*sorted(rows, reverse=True), strict=True))
    threshold, truths = best_threshold(scores / 10, is_tp, is_tp.sum() + unfound), is_tp.sum() + unfound
    if is_tp.any():
        f1 = [
            is_tp[scores / 10 > one].sum() / ((scores / 10 > one).sum() + truths)
            for one in (threshold, *np.arange(0.05, 0.7, 0.1))
        ]
        assert f1[0] == max(f1)
    else:
        assert threshold is None


def test_a_group_is_drawn_whole_and_one_group_gives_no_interval():
    weights = Bootstrap.of(pd.Series(["a", "a", "b", "c"])).weights
    assert ((weights[0] == weights[1]).all(), set(weights[1:].sum(axis=0))) == (True, {3})
    assert Bootstrap.of(pd.Series(["a", "a"])).margin(pd.Series([0.1, 0.2])) is None
    truths = pd.DataFrame({"rare": [2, 1, 0], "common": [1, 0, 1]})
    margins = Bootstrap.of(pd.Series(["a", "a", "b"])).margins(truths / 10, truths)
    assert (margins["rare"], margins["common"] > 0) == (None, True)


@pytest.fixture
def perfect():
    truth = made_up_truth(np.random.default_rng(0), 2, 10)
    return Predictions(truth, truth.boxes.assign(score=1.0), 0.1 + 0.8 * truth.action_matrix(), "ava-uncapped")


def with_errors(predictions, fault):
    people, actions, some = (
        predictions.people.copy(),
        predictions.actions.copy(),
        np.arange(len(predictions.people)) % 3 == 0,
    )
    if fault == "missed_people":
        return predictions.subset(slice(None), ~some)
    if fault == "poor_boxes":
        people.loc[some, ["x1", "x2"]] += 0.1
    elif fault == "false_boxes":
        people = pd.concat([people, people[some].assign(x1=0.6, x2=0.8)], ignore_index=True)
        actions = np.vstack([actions, np.full((some.sum(), len(CLASSES)), 0.95)])
    else:
        actions[some] = 1.02 - actions[some]
    return replace(predictions, people=people, actions=actions)


@pytest.mark.parametrize(
    ("fault", "pictured"),
    [
        ("poor_boxes", set()),
        ("false_boxes", {"false_boxes"}),
        ("missed_people", {"missed_people"}),
        ("wrong_actions", {"false_actions", "missed_actions"}),
    ],
)
def test_each_kind_of_error_is_attributed_to_its_own_cause(perfect, fault, pictured):
    predictions = with_errors(perfect, fault)
    losses = ErrorAnalysis(predictions).map_losses()
    assert predictions.metrics.map < 0.9
    assert losses == pytest.approx(dict.fromkeys(losses, 0) | {fault: 1 - predictions.metrics.map})
    assert {kind for kind, rows in ErrorAnalysis(predictions).mistakes({})._asdict().items() if len(rows)} == pictured


def test_finding_nobody_is_all_missed_people(perfect):
    nobody = ErrorAnalysis(perfect.subset(slice(None), slice(0)))
    assert (nobody.map_losses()["missed_people"], nobody.predictions.matches.thresholds()) == (1, {})
    assert len(nobody.mistakes({}).missed_people) == perfect.truth.action_matrix().any(axis=1).sum()


def test_slices_by_the_number_of_actors(perfect):
    """The second video has three people on each keyframe, of whom only the first is found."""
    boxes = perfect.truth.boxes
    others = [boxes[boxes.video == "v01"].assign(x1=left, x2=left + 0.2) for left in (0.4, 0.7)]
    crowded = replace(perfect, truth=replace(perfect.truth, boxes=pd.concat([boxes, *others], ignore_index=True)))
    assert crowded.by_crowd() == {"1": {"people": 10, "map": 1}, "2 to 3": {"people": 30, "map": pytest.approx(1 / 3)}}
    assert list(crowded.by_size()) == ["small"]
