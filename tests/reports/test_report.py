import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from answered import answers_of
from hypothesis import example, given
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric

from actorlab.data.classes import rename_classes
from actorlab.data.profile import DatasetProfile
from actorlab.evaluation.comparison import Bootstrap, Comparison
from actorlab.evaluation.detections import DetectionMatches, DetectionMetrics
from actorlab.reports.comparison import comparison_tables, write_comparison_report
from actorlab.reports.dataset import write_dataset_report
from actorlab.reports.detection import write_detection_report
from actorlab.reports.evaluation import write_evaluation_report
from actorlab.reports.sweep import write_sweep_report
from actorlab.runtime.mlflow.tracking import metric_names
from actorlab.tuning.settings import SweepSettings
from actorlab.tuning.trial_store import RungResult, Trial, TrialStore

HOSTILE = {"jump": "<b>sit</b>", "wave": "=1+1", "stand": '"><img src=x.png>'}


@pytest.fixture
def predictions(prepared):
    """With every kind of mistake, hostile names, and a class that nobody does."""
    truth = rename_classes(prepared.dataset.of_split("train"), HOSTILE).without_videos({"<b>hall": "it is cut short"})
    truth = replace(
        truth, manifest=truth.manifest.model_copy(update={"classes": truth.manifest.classes | {"fly": None}})
    )
    predictions = answers_of(truth, np.random.default_rng(0), 2).subset(
        slice(None), np.arange(len(truth.boxes)) % 9 > 0
    )
    strays = np.arange(len(predictions.people)) % 11 == 0
    return replace(
        predictions,
        people=predictions.people.assign(
            y1=predictions.people.y1.mask(strays, 0), y2=predictions.people.y2.mask(strays, 0.1)
        ),
    )


def evaluation_report(folder, predictions, entries):
    method = {"protocol": "jhmdb", "split": "val", "boxes": "x", "videos": 4, "keyframes": 24, "every": 1, "model": "m"}
    method["rescoring"] = [{"rule": "<b>sit</b>", "strength": 1, "people": 2, "before": 0.2, "after": 0.25}]
    write_evaluation_report(folder, predictions, Bootstrap.of(predictions.truth.videos.video), method, entries)
    return folder / "index.html"


def test_the_metrics_of_an_evaluation(predictions, prepared, tmp_path):
    page = evaluation_report(tmp_path / "report", predictions, prepared.entries).read_text()
    assert ("<b>" in page, "left out of the mean" in page) == (False, True)
    assert "Left out &lt;b&gt;hall: it is cut short." in page
    metrics = json.loads((tmp_path / "report/metrics.json").read_text())
    assert (metrics["per_class"], metrics["protocol"]) == (predictions.metrics.per_class, "jhmdb")
    assert metrics["interval"][0] < metrics["map"] == predictions.metrics.map < metrics["interval"][1]
    assert sum(metrics["lost_to"].values()) == pytest.approx(1 - metrics["map"])


def test_ava_class_names_become_metric_names():
    names = {"sing to (e.g., self, a/group)": "sing to _e_g__ self_ a_group_", "跑步": "跑步", "sit": "sit"}
    assert metric_names(names) == names


@given(st.lists(st.text("aA/._,:-\n น\u0e31\u0e34\u0e48\u093e🏃🚶", min_size=1, max_size=3), unique=True))
@example(["นั่ง", "นิ่ง", "a/b", "a.b", "a_b", "Walk", "walk", "x" * 300, "x" * 301])
def test_any_class_names_become_distinct_keys_that_mlflow_accepts(names):
    keys = [f"val/ap/{key}" for key in metric_names(names).values()]
    assert len({key.casefold() for key in keys}) == len(names)
    for key in keys:
        _validate_metric(key, 0.5, 0, 0)


def test_names_that_differ_in_a_mark_have_different_keys_in_separate_runs():
    assert metric_names(["นั่ง"])["นั่ง"] != metric_names(["นิ่ง"])["นิ่ง"]


PROBE = """<script>addEventListener("load", () => { document.body.textContent = JSON.stringify({
  widths: [...document.images].map(image => image.naturalWidth),
  reaches: [...document.querySelectorAll("polyline")].map(line => line.getBBox().x + line.getBBox().width),
  fetched: performance.getEntriesByType("resource").map(entry => entry.name),
  markup: document.querySelectorAll("b").length,
  cells: [...document.querySelectorAll("td")].map(cell => cell.textContent),
  overflow: document.documentElement.scrollWidth - innerWidth,
  headings: [...document.querySelectorAll("h2")].map(heading => heading.textContent),
}) })</script>"""


def in_a_browser(page):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on the PATH")
    page.write_text(page.read_text() + PROBE)
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = [
        "--headless",
        "--no-first-run",
        *(f"--disable-{what}" for what in quiet),
        f"--user-data-dir={page.parent}/user",
    ]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    shown = subprocess.run(
        ["chromium", *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120
    )
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", shown.stdout)[1]))


@pytest.mark.slow
def test_the_data_page_in_a_browser(prepared, tmp_path):
    name = '"><img src=x.png>'
    prepared = replace(prepared, dataset=rename_classes(prepared.dataset, {"jump": name}))
    write_dataset_report(tmp_path / "report", prepared, DatasetProfile.from_dataset(prepared.dataset))
    seen = in_a_browser(tmp_path / "report/index.html")
    assert (set(seen["widths"]), seen["fetched"]) == ({400}, [])
    assert len(seen["widths"]) > 20
    assert seen["headings"][-7:] == prepared.dataset.classes


@pytest.mark.slow
def test_the_detector_page_in_a_browser(prepared, tmp_path):
    name, truth = '"><img src=x.png>', prepared.dataset.of_videos(["train-04"])
    truth = replace(truth, **{table: rows.assign(video=name) for table, rows in truth.tables().items()})
    perfect = truth.boxes.assign(score=np.linspace(0.6, 1, len(truth.boxes)))
    fusion, poor = (DetectionMetrics(DetectionMatches.of(truth, found), 0.5) for found in (perfect, perfect[::2]))
    members = {"good": fusion, "poor": poor}
    write_detection_report(tmp_path / "report", fusion, members, {name: prepared.entries["train-04"]}, "val")
    seen = in_a_browser(tmp_path / "report/index.html")
    assert (seen["widths"], seen["fetched"]) == ([640] * 4, [])
    assert seen["headings"][-3:] == [f"Worst frames: {one}" for one in ("Fused ensemble", *members)]
    assert [max(seen["reaches"][:3]), min(seen["reaches"][:3])] == pytest.approx([100, 50], abs=3)


@pytest.mark.slow
def test_the_evaluation_and_comparison_pages_in_a_browser(predictions, prepared, tmp_path):
    seen = in_a_browser(evaluation_report(tmp_path / "report", predictions, prepared.entries))
    assert (seen["widths"], len(seen["reaches"])) == ([400] * 16, len(predictions.metrics.per_class))
    assert {"By class", "By box size", "By number of actors", "By video, worst first"} < set(seen["headings"])

    comparison = Comparison.of(
        predictions,
        answers_of(predictions.truth, np.random.default_rng(1), 9),
        Bootstrap.of(predictions.truth.videos.video),
    )
    write_comparison_report(tmp_path / "both", comparison, comparison_tables(comparison), {"A": "<b>a", "B": "b"}, [])
    both = in_a_browser(tmp_path / "both/index.html")
    assert len(both["reaches"]) == 2 * len(seen["reaches"])
    for page in (seen, both):
        assert (page["fetched"], page["markup"], page["overflow"] <= 0) == ([], 0, True)
        assert set(HOSTILE.values()) < set(page["cells"])


@pytest.mark.slow
def test_the_sweep_page_in_a_browser(tmp_path):
    names, store = ["<b>sit</b>", r"$\\nosuch$"], TrialStore(tmp_path)
    settings = SweepSettings(space={"rule": names, "lr": {"low": 0.001, "high": 1, "log": True}}, search="random")
    for number, status in enumerate(["finished", "stopped", "failed"]):
        readings = [RungResult(progress=100, step=9, score=0.5, gflops=2)] * (status != "failed")
        point = {"rule": names[number % 2], "lr": 10**-number}
        store.record(Trial(number=number, point=point, status=status, readings=readings, error="<b>no"))
    write_sweep_report(tmp_path / "report", settings, store, "AP", "one person")
    seen = in_a_browser(tmp_path / "report/index.html")
    assert (seen["widths"], seen["fetched"], seen["markup"]) == ([896] * 2, [], 0)
    assert {*names, "stopped", "failed: <b>no"} < set(seen["cells"])
