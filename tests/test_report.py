import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from actorlab.components.data.adjusting import renamed
from actorlab.components.data.profile import Profile
from actorlab.components.metrics.detections import Assessment, Verdict
from actorlab.components.metrics.protocols import Scores
from actorlab.components.platform.tracking import metric_name
from actorlab.components.reports.dataset import write_dataset_page
from actorlab.components.reports.detection import write_detection_report
from actorlab.components.reports.evaluation import write_report


def test_class_names_stay_text_and_absent_classes_are_named(tmp_path):
    name = "<script>alert(1)</script>"
    scores = Scores({0.5: {name: 0.25}}, {name: 4, "sit": 0})
    method = {"protocol": "jhmdb", "split": "val", "boxes": "x", "videos": 1, "keyframes": 4, "every": 1, "model": "m"}
    method |= {"by_size": {}, "rescoring": [{"rule": name, "strength": 1, "people": 2, "before": 0.2, "after": 0.25}]}
    write_report(tmp_path / "report", scores, method, {"<b>hall": "it is cut short"})
    page = (tmp_path / "report/index.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "left out of the mean" in page
    assert "Left out &lt;b&gt;hall: it is cut short." in page
    metrics = json.loads((tmp_path / "report/metrics.json").read_text())
    assert (metrics["map"], metrics["per_class"], metrics["protocol"]) == (0.25, scores.per_class, "jhmdb")


def test_ava_class_names_become_metric_names():
    assert metric_name("sing to (e.g., self, a/group)") == "sing to _e_g__ self_ a_group_"


PROBE = """<script>addEventListener("load", () => { document.body.textContent = JSON.stringify({
  widths: [...document.images].map(image => image.naturalWidth),
  reaches: [...document.querySelectorAll("polyline")].map(line => line.getBBox().x + line.getBBox().width),
  fetched: performance.getEntriesByType("resource").map(entry => entry.name),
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
    prepared = replace(prepared, dataset=renamed(prepared.dataset, {"jump": name}))
    write_dataset_page(tmp_path / "report", prepared, Profile.of(prepared.dataset))
    seen = in_a_browser(tmp_path / "report/index.html")
    assert (set(seen["widths"]), seen["fetched"]) == ({400}, [])
    assert len(seen["widths"]) > 20
    assert seen["headings"][-7:] == prepared.dataset.classes


@pytest.mark.slow
def test_the_detector_page_in_a_browser(prepared, tmp_path):
    name, truth = '"><img src=x.png>', prepared.dataset.of_videos(["train-04"])
    truth = replace(truth, **{table: rows.assign(video=name) for table, rows in truth.tables().items()})
    perfect = truth.boxes.assign(score=np.linspace(0.6, 1, len(truth.boxes)))
    fusion, poor = (Assessment(Verdict.of(truth, found), 0.5) for found in (perfect, perfect[::2]))
    members = {"good": fusion, "poor": poor}
    write_detection_report(tmp_path / "report", fusion, members, {name: prepared.entries["train-04"]}, "val")
    seen = in_a_browser(tmp_path / "report/index.html")
    assert (seen["widths"], seen["fetched"]) == ([640] * 4, [])
    assert seen["headings"][-3:] == [f"Worst frames: {one}" for one in ("All, fused", *members)]
    assert [max(seen["reaches"][:3]), min(seen["reaches"][:3])] == pytest.approx([100, 50], abs=3)
