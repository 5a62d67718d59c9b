from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from answered import CLASSES, answers_of, made_up_truth

from actorlab.evaluation.comparison import Bootstrap, Comparison
from actorlab.evaluation.gate import PromoteSettings, challenger_checks, first_model_checks


def failed(candidate, champion, units=None, **settings):
    bootstrap = Bootstrap.of(champion.truth.videos.video if units is None else pd.Series(units))
    checks = challenger_checks(
        candidate, champion, Comparison.of(champion, candidate, bootstrap), PromoteSettings(**settings)
    )
    return [check.name for check in checks if not check.passed]


@pytest.fixture
def model():
    rng = np.random.default_rng(0)
    truth = made_up_truth(rng)
    return lambda skill: answers_of(truth, rng, skill)


def test_a_better_model_passes_and_a_worse_or_the_same_one_does_not(model):
    champion = model(1.5)
    assert failed(model(3), champion) == []
    assert failed(model(0.3), champion) == ["gain", "classes"]
    assert failed(champion, champion) == ["gain"]


def test_a_gain_in_the_mean_does_not_excuse_a_class_that_falls(model):
    candidate, champion = model([5, 5, 1]), model([0.3, 0.3, 3])
    assert (failed(candidate, champion), failed(candidate, champion, max_class_drop=0.6)) == (["classes"], [])


def test_one_group_proves_nothing(model):
    assert failed(model(5), model(0), units=["film"] * 20) == ["gain"]


def test_changed_classes_are_compared_on_those_shared_and_new_ones_need_the_minimum(model):
    champion, strong = model(1.5).of_classes(CLASSES[:2]), model([3, 3, -3])
    assert failed(strong, champion, minimum=0.5) == ["new class"]
    assert failed(strong, champion, minimum=0.1) == []
    assert failed(model([1, 1, 9]), champion, max_class_drop=1) == ["gain"]
    assert failed(strong.of_classes(["run"]), champion) == ["lost classes"]
    unlabelled = replace(strong, truth=replace(strong.truth, boxes=strong.truth.boxes.assign(actions=[["run"]] * 240)))
    assert "new class" in failed(unlabelled, replace(champion, truth=unlabelled.truth.of_classes(CLASSES[:2])))


def test_a_failed_check_explains_its_cause_and_its_limit(model):
    def explanations(candidate, champion):
        comparison = Comparison.of(champion, candidate, Bootstrap.of(champion.truth.videos.video))
        checks = challenger_checks(candidate, champion, comparison, PromoteSettings())
        return {check.name: check.words for check in checks}

    weak, strong = model(0.3), model(3)
    worse = explanations(weak, strong)
    assert "is no better: it must gain more than 0." in worse["gain"]
    assert "(paired bootstrap over 20 videos or groups, p < 0.05)" in worse["gain"]
    assert "(promote.max_class_drop): '" in worse["classes"]
    assert "is significant" in explanations(strong, weak)["gain"]
    only_run = replace(strong, truth=replace(strong.truth, boxes=strong.truth.boxes.assign(actions=[["run"]] * 240)))
    new = explanations(only_run, only_run.of_classes(CLASSES[:2]))["new class"]
    assert "'wave', and no validation video has a label of it" in new
    assert "Add validation videos" in new


def test_a_first_model_needs_the_minimum(model):
    settings = PromoteSettings(minimum=0.6)
    assert [first_model_checks(model(skill), settings)[0].passed for skill in (0, 3)] == [False, True]


@pytest.mark.slow
@pytest.mark.parametrize(("videos", "error_rate", "least", "most"), [(8, 0.05, 0.02, 0.1), (30, 0.2, 0.13, 0.27)])
def test_an_equal_model_passes_at_about_the_stated_rate(videos, error_rate, least, most):
    """Out of 300, the share that passes has a deviation of 0.013 at the first rate, and 0.023 at the second."""
    rng, passes = np.random.default_rng(0), []
    for _ in range(300):
        truth = made_up_truth(rng, videos)
        passes.append("gain" not in failed(*(answers_of(truth, rng, 1.5) for _ in "ab"), error_rate=error_rate))
    assert least <= np.mean(passes) <= most
