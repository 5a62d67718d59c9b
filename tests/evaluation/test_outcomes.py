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


def with_copies(answers, counts):
    """Each video as often as `counts` says, under new names."""

    def rows(table):
        times = table.video.map(dict(zip(answers.truth.videos.video, counts, strict=True))).to_numpy()
        places = np.repeat(np.arange(len(table)), times)
        copies = table.iloc[places].reset_index(drop=True)
        return copies.assign(video=copies.video + "-" + copies.groupby(places).cumcount().astype(str)), places

    tables = {name: rows(getattr(answers.truth, name))[0] for name in ("videos", "keyframes", "boxes")}
    people, places = rows(answers.people)
    return Predictions(replace(answers.truth, **tables), people, answers.actions[places], answers.protocol)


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
    answers = answers_of(made_up_truth(rng, 4, 5), rng, 1, protocol)
    reweighted = answers.matches.reweighted(np.array(counts, float)[:, None]).iloc[0].dropna()
    assert reweighted.to_dict() == pytest.approx(with_copies(answers, counts).metrics.per_class)


def test_each_video_scores_as_it_would_alone():
    rng = np.random.default_rng(0)
    answers = answers_of(made_up_truth(rng, 3, 3), rng, 0.5)
    alone = [with_copies(answers, counts).metrics.map for counts in np.eye(3, dtype=int)]
    assert answers.matches.by_video().tolist() == pytest.approx(alone)


@given(st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1, max_size=12), st.integers(0, 3))
def test_no_threshold_has_a_better_f1(rows, unfound):
    scores, right = map(np.array, zip(*sorted(rows, reverse=True), strict=True))
    threshold, truths = best_threshold(scores / 10, right, right.sum() + unfound), right.sum() + unfound
    if right.any():
        f1 = [
            right[scores / 10 > one].sum() / ((scores / 10 > one).sum() + truths)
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


def spoiled(answers, fault):
    people, actions, some = answers.people.copy(), answers.actions.copy(), np.arange(len(answers.people)) % 3 == 0
    if fault == "missed_people":
        return answers.part(slice(None), ~some)
    if fault == "poor_boxes":
        people.loc[some, ["x1", "x2"]] += 0.1
    elif fault == "false_boxes":
        people = pd.concat([people, people[some].assign(x1=0.6, x2=0.8)], ignore_index=True)
        actions = np.vstack([actions, np.full((some.sum(), len(CLASSES)), 0.95)])
    else:
        actions[some] = 1.02 - actions[some]
    return replace(answers, people=people, actions=actions)


@pytest.mark.parametrize(
    ("fault", "pictured"),
    [
        ("poor_boxes", set()),
        ("false_boxes", {"false_boxes"}),
        ("missed_people", {"missed"}),
        ("wrong_actions", {"invented", "overlooked"}),
    ],
)
def test_a_fault_is_put_down_to_its_own_cause(perfect, fault, pictured):
    answers = spoiled(perfect, fault)
    losses = ErrorAnalysis(answers).losses()
    assert answers.metrics.map < 0.9
    assert losses == pytest.approx(dict.fromkeys(losses, 0) | {fault: 1 - answers.metrics.map})
    assert {kind for kind, rows in ErrorAnalysis(answers).mistakes({})._asdict().items() if len(rows)} == pictured


def test_finding_nobody_is_all_missed_people(perfect):
    nobody = ErrorAnalysis(perfect.part(slice(None), slice(0)))
    assert (nobody.losses()["missed_people"], nobody.answers.matches.thresholds()) == (1, {})
    assert len(nobody.mistakes({}).missed) == perfect.truth.action_matrix().any(axis=1).sum()


def test_slices_by_the_number_of_actors(perfect):
    """The second video has three people on each keyframe, of whom only the first is found."""
    boxes = perfect.truth.boxes
    others = [boxes[boxes.video == "v01"].assign(x1=left, x2=left + 0.2) for left in (0.4, 0.7)]
    crowded = replace(perfect, truth=replace(perfect.truth, boxes=pd.concat([boxes, *others], ignore_index=True)))
    assert crowded.by_crowd() == {"1": {"people": 10, "map": 1}, "2 to 3": {"people": 30, "map": pytest.approx(1 / 3)}}
    assert list(crowded.by_size()) == ["small"]
