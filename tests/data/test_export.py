"""What is exported imports again as the same labels."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from painted import number_in
from PIL import Image

from actorlab.data.dataset import Dataset, Manifest
from actorlab.data.tables import BOX

CLASSES = {'say "hi", twice': 0, "café\\": 7, "# sit": None}
VIDEOS = ["-5KQ", "=a, b", "run/é"]
start = st.floats(-0.1, 0.8).map(lambda value: round(value, 3))
people = st.lists(
    st.tuples(
        st.sampled_from(VIDEOS),
        st.sampled_from([0.0, 0.3, 1.0]),
        start,
        start,
        st.none() | st.integers(0, 9),
        st.sets(st.sampled_from(list(CLASSES))).map(lambda chosen: [name for name in CLASSES if name in chosen]),
    ),
    min_size=1,
    max_size=8,
    unique_by=lambda person: person[:4],
)
each_in_the_same_folder = settings(
    max_examples=5, phases=[Phase.generate], suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@pytest.fixture
def export(workdir, command):
    paths = [workdir.video(f"{name}.mp4").relative_to(workdir.videos).as_posix() for name in VIDEOS]
    folder = workdir.videos

    def export(label_format, people):
        videos = pd.DataFrame(
            {"video": VIDEOS, "path": paths, "width": 200, "height": 100, "labelled": [list(CLASSES)] * 3}
        )
        keyframes = videos[["video"]].merge(pd.DataFrame({"seconds": [0, 0.3, 1]}), "cross")
        boxes = pd.DataFrame(people, columns=["video", "seconds", "x1", "y1", "track", "actions"])
        boxes = boxes.assign(x2=boxes.x1 + 0.25, y2=boxes.y1 + 0.5)
        dataset = Dataset(Manifest(sources=("test",), classes=CLASSES, multi_label=True), videos, keyframes, boxes)
        replace(dataset, ignored=boxes[:1]).save(folder)
        for old in (workdir.out, workdir.root / "exported"):
            shutil.rmtree(old, ignore_errors=True)
        assert command("export-labels", label_format, folder, "--out", workdir.root / "exported").code == 0
        return Dataset.load(folder).at_keyframes(keyframes), workdir.root / "exported"

    return export


@each_in_the_same_folder
@given(people)
@pytest.mark.slow
def test_ava(workdir, export, people):
    dataset, folder = export("ava", people)
    again = workdir.imports("ava", folder / "labels.csv", "--labels", folder / "labels.pbtxt")
    assert set(again.classes) == set(CLASSES)
    assert again.keyframes.equals(dataset.keyframes)
    assert again.boxes[["video", *BOX]].equals(dataset.boxes[["video", *BOX]])
    assert [(*row[:3], set(row[3])) for row in workdir.rows(again.boxes)] == [
        (*row[:3], set(row[3])) for row in workdir.rows(dataset.boxes)
    ]
    assert not any(line.lstrip('"').startswith("=") for line in (folder / "labels.csv").read_text().splitlines())


@each_in_the_same_folder
@given(people)
@pytest.mark.slow
def test_coco(workdir, export, people):
    dataset, folder = export("coco", people)
    for image in json.loads((folder / "labels.json").read_text())["images"]:
        assert number_in(np.array(Image.open(folder / "images" / image["file_name"]))) == round(10 * image["seconds"])
    workdir.videos = folder / "images"
    again = workdir.imports("coco", folder / "labels.json")
    assert (again.classes, len(again.keyframes)) == (list(CLASSES), 9)
    for table in ("boxes", "ignored"):
        assert [row[1:] for row in workdir.rows(getattr(again, table))] == [
            row[1:] for row in workdir.rows(getattr(dataset, table))
        ]
