import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import sample_settings

from actorlab.core.errors import UserError
from actorlab.tuning.search import next_point, next_trial
from actorlab.tuning.settings import SweepSettings
from actorlab.tuning.trial_store import RungResult, Trial, TrialStore


def searched(settings, score=lambda point: 0.5, seed=0, trials=()):
    trials = list(trials)
    while (point := next_point(settings, trials, seed)) is not None:
        result = RungResult(progress=1000, step=1, score=score(point), gflops=1)
        trials.append(Trial(number=len(trials), point=point, status="finished", readings=[result]))
    return trials


def test_the_default_grid_is_run_whole_and_shuffled():
    points = [tuple(trial.point.values()) for trial in searched(SweepSettings())]
    assert sorted(points) == [(scale, size) for scale in (1, 1.5, 2, 2.5) for size in (112, 160, 192, 224)] != points


@pytest.mark.parametrize("search", ["random", "optuna"])
def test_draws_keep_to_the_space_never_repeat_and_resume_from_saved_trials(search, tmp_path):
    space = {"lr": {"low": 1e-5, "high": 0.1, "log": True}, "n": {"low": 1, "high": 3}, "sizes": [[8, 16], None, "x"]}
    settings = SweepSettings(space=space, search=search, trials=9)
    trials = searched(settings)
    points = [trial.point for trial in trials]
    assert all(1e-5 <= one["lr"] <= 0.1 and one["n"] in (1, 2, 3) and one["sizes"] in space["sizes"] for one in points)
    assert len({str(point) for point in points}) == 9
    for trial in trials[:5]:
        TrialStore(tmp_path).record(trial)
    assert searched(settings, trials=TrialStore(tmp_path).trials.values()) == trials
    assert len(searched(SweepSettings(space={"n": [1, 2, 3]}, search=search))) == 3


def test_optuna_closes_in_on_a_peak_and_random_search_does_not():
    def mean_score(search):
        settings = SweepSettings(space={"x": {"low": 0.0, "high": 10.0}}, search=search, trials=24)
        trials = searched(settings, lambda point: math.exp(-abs(point["x"] - 7)))
        return sum(trial.latest.score for trial in trials[12:]) / 12

    assert mean_score("optuna") > 1.5 * mean_score("random")


def test_the_winner_was_trained_to_the_end_and_is_the_cheapest_of_equals(tmp_path):
    store = TrialStore(tmp_path)
    for number, (status, score, cost) in enumerate([("stopped", 0.9, 1), ("finished", 0.8, 3), ("finished", 0.8, 2)]):
        result = RungResult(progress=100, step=1, score=score, gflops=cost)
        store.record(Trial(number=number, point={}, status=status, readings=[result]))
    assert store.winner.number == 2


@given(st.permutations(range(16)), st.integers(1, 4), st.integers(1, 16))
def test_asha_trains_the_best_to_its_end_and_stops_most_others(ranks, at_once, count):
    sweep, trials, running = SweepSettings(space={"rank": list(ranks[:count])}), {}, []
    while (trial := next_trial(sweep, trials.values(), 0) if len(running) < at_once else None) or running:
        if trial:
            trials[trial.number] = trial.model_copy(update={"status": "running"})
            running.append(trial)
        else:
            trial = running.pop(0)
            result = RungResult(
                progress=sweep.rungs[len(trial.readings)], step=1, score=trial.point["rank"] / 16, gflops=1
            )
            status = "finished" if result.progress == 1000 else "stopped"
            trials[trial.number] = trial.model_copy(update={"readings": (*trial.readings, result), "status": status})
    finished = [trial.point["rank"] for trial in trials.values() if trial.status == "finished"]
    assert (len(trials), max(finished)) == (count, max(ranks[:count]))
    assert len(finished) <= max(1, count // 3)


def test_rungs():
    assert [SweepSettings(first_look=share).rungs for share in (0.1, 0.25, 1)] == [
        [100, 400, 1000],
        [250, 1000],
        [1000],
    ]


def test_an_argument_adds_a_setting_to_the_space_or_replaces_it():
    assert sample_settings("sweep.space.train.lr=[0.1]", "sweep.space.clip.size=[8]").sweep.space == {
        "clip.expand": [1, 1.5],
        "clip.size": [8],
        "train.lr": [0.1],
    }


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ("{train.lr: {low: 0.1, high: 1}}", "a grid needs a list"),
        ("{train.lr: {low: 1, high: 0.1}}", "low must be below high"),
        ("{train.lr: 0.1}", "train.lr.values: Input should be a valid list"),
        ("{train.lr: []}", "at least 1 item"),
        ("{}", "at least 1 item"),
    ],
)
def test_a_bad_space(space, message):
    with pytest.raises(UserError, match=message):
        sample_settings(f"sweep.space={space}")
