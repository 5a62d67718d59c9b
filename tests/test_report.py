import json

from actorlab.components.metrics.protocols import Scores
from actorlab.components.platform.tracking import metric_name
from actorlab.components.reports.evaluation import write_report


def test_class_names_stay_text_and_absent_classes_are_named(tmp_path):
    name = "<script>alert(1)</script>"
    scores = Scores({name: 0.25, "sit": None}, {name: 4, "sit": 0})
    method = {"protocol": "jhmdb", "split": "val", "boxes": "x", "videos": 1, "keyframes": 4, "every": 1, "model": "m"}
    write_report(tmp_path / "report", scores, method)
    page = (tmp_path / "report/index.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert "left out of the mean" in page
    metrics = json.loads((tmp_path / "report/metrics.json").read_text())
    assert (metrics["map"], metrics["per_class"], metrics["protocol"]) == (0.25, scores.per_class, "jhmdb")


def test_ava_class_names_become_metric_names():
    assert metric_name("sing to (e.g., self, a/group)") == "sing to _e_g__ self_ a_group_"
