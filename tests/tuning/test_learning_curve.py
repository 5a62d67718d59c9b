"""A sweep over `train.clips_per_class`: its points, its winner and its plot."""

import pytest

from actorlab.reports.sweep import learning_curve, write_sweep_report
from actorlab.tuning.learning_curve import curve_points, sweep_winner
from actorlab.tuning.settings import SweepSettings
from actorlab.tuning.trial_store import RungResult, Trial, TrialStore

SETTINGS = SweepSettings(space={"train.clips_per_class": [None, 10, 2], "seed": [0, 1], "name": ["<b>", "z"]})
SCORES = {  # of each seed, with None for a failed trial
    ("<b>", None): (0.5, 0.9),
    ("<b>", 10): (0.95, 0.97),
    ("<b>", 2): (0.1, None),
    ("z", None): (0.7, 0.8),
    ("z", 10): (None, None),
    ("z", 2): (0.2, 0.4),
}


@pytest.fixture
def store(tmp_path):
    store = TrialStore(tmp_path)
    for (name, clips), scores in SCORES.items():
        for seed, score in enumerate(scores):
            point = {"train.clips_per_class": clips, "seed": seed, "name": name}
            readings = [RungResult(progress=1000, step=100, score=score, gflops=1)] if score else []
            status, error = ("finished", None) if score else ("failed", "No.")
            store.record(Trial(number=len(store.trials), point=point, status=status, readings=readings, error=error))
    return store


def test_no_trial_of_a_curve_is_stopped_early():
    assert (SETTINGS.first_look, SETTINGS.rungs) == (0.1, [1000])


def test_the_winner_has_the_best_mean_with_the_most_clips_and_not_the_luckiest_score(store):
    assert sweep_winner(SETTINGS, store).point == {"train.clips_per_class": None, "seed": 1, "name": "z"}
    assert sweep_winner(SweepSettings(), store).latest.score == 0.97


def test_the_plot_has_a_line_of_means_and_ranges_for_each_other_setting(store):
    figure = learning_curve(curve_points(store.trials.values()), "Frame-mAP")
    (axes,) = figure.axes
    assert [label.get_text() for label in axes.get_xticklabels()] == ["2", "10", "all"]
    assert [text.get_text() for text in figure.legends[0].texts] == ['name="<b>"', 'name="z"']
    assert [line.get_xdata().round().tolist() for line in axes.lines] == [[0, 1, 2], [0, 2]]
    assert [*axes.lines[0].get_ydata(), *axes.lines[1].get_ydata()] == pytest.approx([0.1, 0.96, 0.7, 0.3, 0.75])
    assert [bar[:, 1].tolist() for bar in axes.collections[1].get_segments()] == [[0.2, 0.4], [0.7, 0.8]]


def test_the_report_shows_the_curve_and_its_figures(store, tmp_path):
    write_sweep_report(tmp_path / "report", SETTINGS, store, "Frame-mAP", "one person")
    page = (tmp_path / "report/index.html").read_text()
    assert {file.name for file in (tmp_path / "report").iterdir()} == {"index.html", "learning-curve.png"}
    assert (">0.7500<" in page, ">all<" in page, "<b>" in page) == (True, True, False)
