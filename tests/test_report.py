import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

from actorlab.components.data.adjusting import renamed
from actorlab.components.data.profile import Profile
from actorlab.components.metrics.protocols import Scores
from actorlab.components.platform.tracking import metric_name
from actorlab.components.reports.dataset import write_dataset_page
from actorlab.components.reports.evaluation import write_report


def test_class_names_stay_text_and_absent_classes_are_named(tmp_path):
    name = "<script>alert(1)</script>"
    scores = Scores({0.5: {name: 0.25}}, {name: 4, "sit": 0})
    method = {"protocol": "jhmdb", "split": "val", "boxes": "x", "videos": 1, "keyframes": 4, "every": 1, "model": "m"}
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
  fetched: performance.getEntriesByType("resource").map(entry => entry.name),
  headings: [...document.querySelectorAll("h2")].map(heading => heading.textContent),
}) })</script>"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_the_data_page_in_a_browser(prepared, tmp_path):
    name = '"><img src=x.png>'
    prepared = replace(prepared, dataset=renamed(prepared.dataset, {"jump": name}))
    write_dataset_page(tmp_path / "report", prepared, Profile.of(prepared.dataset))
    page = tmp_path / "report/index.html"
    page.write_text(page.read_text() + PROBE)
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = [
        "--headless",
        "--no-first-run",
        *(f"--disable-{what}" for what in quiet),
        f"--user-data-dir={tmp_path}/user",
    ]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    shown = subprocess.run(
        ["chromium", *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120
    )
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", shown.stdout)[1]))
    assert (set(seen["widths"]), seen["fetched"]) == ({400}, [])
    assert len(seen["widths"]) > 20
    assert seen["headings"][-7:] == prepared.dataset.classes
