import json
import pickle

import numpy as np
import pytest

TRUTH = "v,0902,0.1,0.1,0.5,0.5,1,0\nv,0902,0.6,0.6,0.9,0.9,2,1\nv,0903\n"
PRED = "v,902,0.1,0.1,0.5,0.5,1,0.5\nv,903,0.1,0.1,0.5,0.5,1,0.9\nv,902,0.6,0.6,0.9,0.9,2,0.8\n"


@pytest.fixture
def score(command, tmp_path):
    """Options are paths, or the contents of files. Gives the figures, or the error."""

    def score(protocol, **files):
        options = []
        for name, content in files.items():
            if isinstance(content, str | bytes):
                (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
                content = tmp_path / name
            options += [f"--{name}", content]
        result = command("score", "--protocol", protocol, "--json", *options)
        assert result.code in (0, 2)
        return result.err if result.code else json.loads(result.out)

    return score


def test_the_ava_reference(score, shared):
    folder, labels = shared / "scoring/ava", shared / "data/ava/ava_action_list_v2.2_for_activitynet_2019.pbtxt"
    figures = score("ava", truth=folder / "gt.csv", pred=folder / "pred.csv", labels=labels)
    expected = json.loads((folder / "expected.json").read_text())
    assert figures["map"] == pytest.approx(expected["map"], abs=1e-9)
    assert figures["per_class"] == pytest.approx(expected["per_class"], abs=1e-9)


def test_the_18_ava_rules(score, shared):
    cases = json.loads((shared / "scoring/ava/rules.json").read_text())
    assert len(cases) == 18
    for case in cases:
        figures = score("ava", truth="\n".join(case["truth"]), pred="\n".join(case["pred"]), labels="1: a\n2: b")
        assert figures["map"] == pytest.approx(case["map"], abs=1e-9), case["name"]
        assert figures["per_class"] == pytest.approx(case["per_class"], abs=1e-9), case["name"]


@pytest.mark.parametrize(
    ("protocol", "truth", "pred", "tolerance"),
    [
        ("crowdhuman", "scoring/crowdhuman/gt.odgt", "pred.odgt", 1e-6),
        ("jhmdb", "data/jhmdb/JHMDB-GT.pkl", "pred.csv", 1e-5),
    ],
)
def test_the_other_references(score, shared, protocol, truth, pred, tolerance):
    figures = score(protocol, truth=shared / truth, pred=shared / "scoring" / protocol / pred)
    expected = json.loads((shared / "scoring" / protocol / "expected.json").read_text())
    assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=tolerance)


def test_exclusions_leave_both_sides(score):
    assert score("ava", truth=TRUTH, pred=PRED)["per_class"] == {"1": 0.5, "2": 1}
    assert score("ava", truth=TRUTH, pred=PRED, exclude="v,0903\n")["per_class"] == {"1": 1, "2": 1}


def test_our_own_predictions_file(score):
    pred = 'video,seconds,x1,y1,x2,y2,action,score,track\n\'-v,902,0.1,0.1,0.5,0.5,"sit, then",0.5,7\n'
    figures = score("ava-uncapped", truth=TRUTH.replace("v,", "-v,"), pred=pred, labels="1: sit, then\n2: b\n3: c")
    assert (figures["per_class"], figures["without_truth"]) == ({"sit, then": 1, "b": 0}, ["c"])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"pred": ""}, "is empty"),
        ({"pred": PRED + "v,902,10,10,50,50,1,0.5"}, "row 4"),
        ({"pred": PRED + "v,902,0.1,0.1,0.5,0.5,1,nan"}, "score=nan"),
        ({"pred": PRED + "v,902,0.1,0."}, "row 4"),
        ({"truth": "v,902,0.5,0.1,0.1,0.5,1,0"}, "inverted"),
        ({"pred": "v,902,0.1,0.1,0.5,0.5,0,0.5", "labels": "1: a\n2: b"}, "count from 0"),
        ({"pred": "v,902,0.1,0.1,0.5,0.5,sit,0.5"}, "--labels"),
        ({"pred": "v,902,0.1,0.1,0.5,0.5,1,nan"}, "NaN"),
        ({"truth": PRED, "pred": TRUTH}, "as --pred"),
        ({"pred": PRED.replace("v,", "V,")}, "another case"),
        ({"pred": PRED.replace("90", "")}, "No prediction is on a keyframe"),
        ({"labels": "0: a\n1: b"}, "count from 0"),
        ({"labels": "a\nb"}, "has no ids"),
        ({"pred": "video,seconds,track,x1,y1,x2,y2,action,p\nv,902,7,0.1,0.1,0.5,0.5,1,0.5"}, "no score column"),
        ({"split": 2}, "does not take --split"),
    ],
)
def test_faults(score, files, message):
    assert message in score("ava", **{"truth": TRUTH, "pred": PRED} | files)


def test_tubes(score):
    tube = np.array([[frame, 10, 10, 29, 29] for frame in (1, 2, 3, 4)])
    content = {"labels": ["run"], "gttubes": {"v": {0: [tube]}}, "nframes": {"v": 4}, "resolution": {"v": (40, 40)}}
    truth, rows = pickle.dumps(content), [f"v,{frame},run,0.9,10,10,29,29,0" for frame in (1, 2, 3)]
    assert score("jhmdb", truth=truth, pred="\n".join(rows))["map"] == 0.75
    figures = score("video-map", truth=truth, pred="\n".join(rows))
    assert figures["map_at"] == {"0.2": 1, "0.5": 1, "0.75": 1, "0.5:0.95": 0.6}
    assert "skips or repeats a frame" in score("video-map", truth=truth, pred="\n".join(rows[::2]))
    assert "count whole frames from 1" in score("jhmdb", truth=truth, pred="v,0,run,0.9,10,10,29,29")


def test_crowdhuman_needs_every_image(score):
    truth = "".join(f'{{"ID": "{name}", "gtboxes": [{{"tag": "person", "fbox": [1, 1, 5, 9]}}]}}\n' for name in "ab")
    line = '{{"ID": "{}", "width": 20, "height": 20, "dtboxes": []}}\n'
    assert "never run" in score("crowdhuman", truth=truth, pred=line.format("a"))
    figures = score("crowdhuman", truth=truth, pred=line.format("a") + line.format("b"))
    assert (figures["ap"], figures["mmr"], figures["ji"]) == (0, 1, 0)


def test_coco_scores_people_only(score):
    boxes = [(7, [0, 0, 100, 100], 0), (7, [200, 0, 100, 100], 1), (3, [0, 200, 100, 100], 0)]
    annotations = [
        {"id": n, "image_id": 0, "category_id": c, "bbox": b, "iscrowd": k} for n, (c, b, k) in enumerate(boxes)
    ]
    categories = [{"id": 3, "name": "car"}, {"id": 7, "name": "person"}]
    truth = json.dumps({"images": [{"id": 0}], "annotations": annotations, "categories": categories})
    found = [([210, 10, 20, 20], 0.9), ([0, 0, 100, 72], 0.8)]  # in the crowd; IoU 0.72, right at 5 of 10 thresholds
    pred = json.dumps([{"image_id": 0, "category_id": 7, "bbox": box, "score": value} for box, value in found])
    figures = score("coco", truth=truth, pred=pred)
    assert [figures[name] for name in ("ap", "ap50", "ap75")] == pytest.approx([0.5, 1, 0])
    assert score("coco", truth=truth, pred="[]")["ap"] == 0
