"""A training says how long it will take, and does not start on a CPU what it cannot finish."""

import logging

import pytest
from tiny import Recorder, action_task, detector_task, on_cluster

from actorlab.core.errors import UserError
from actorlab.core.progress import format_duration
from actorlab.pipeline.scaffold import recipe_names
from actorlab.training.loop import train

pytestmark = pytest.mark.usefixtures("process_group")

YEARS = "train.steps=10000000000", "train.batch=1"


def test_a_training_of_over_a_day_stops_with_the_alternatives(prepared, tmp_path):
    with pytest.raises(UserError, match=r"about [\d,]+ hours on this CPU, and train.max_cpu_hours is 24") as refusal:
        train(*action_task(prepared, *YEARS), 0, tmp_path, Recorder())
    assert "--recipe default`" in str(refusal.value) and "default" in recipe_names()


def test_a_detectors_refusal_names_its_own_settings(prepared, tmp_path):
    with pytest.raises(UserError, match=r"(?s)--recipe crowd-cpu.*setting detector.train.max_cpu_hours to null"):
        train(*detector_task(prepared, *(f"detector.{one}" for one in YEARS)), 0, tmp_path, Recorder())


def test_it_goes_on_when_told_to(prepared, tmp_path):
    reports = Recorder()
    train(*action_task(prepared, *YEARS, "train.max_cpu_hours=null"), 0, tmp_path, reports, until=12)
    assert sum("speed/expected_seconds" in metrics for metrics in reports.values()) == 1
    assert max(reports) == 12


@pytest.mark.slow
def test_the_user_is_told(prepared, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("actorlab"), "propagate", True)
    with caplog.at_level(logging.INFO, "actorlab"):
        on_cluster(*action_task(prepared, "train.steps=12"), 0, tmp_path, Recorder())
    assert "Training action needs about" in caplog.text


@pytest.mark.parametrize(("recipe", "advice"), [("finetune", "`--recipe default`"), ("default", "suits it")])
def test_init_says_which_recipe_suits_the_machine(command, tmp_path, recipe, advice):
    assert advice in command("init", tmp_path, "--recipe", recipe).out


def test_durations():
    assert [format_duration(one) for one in (0.3, 119, 150, 7100, 380 * 3600)] == [
        *("2 seconds", "119 seconds", "2 minutes", "118 minutes", "380 hours")
    ]
