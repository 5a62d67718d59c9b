"""COCO, CrowdHuman and CityPersons. Each labels a person and an ignore region on a.jpg, and nobody on b.png."""

import io
import json

import numpy as np
import pytest
from scipy.io import savemat

PERSON, REGION = [-20, 10, 60, 50], [100, 0, 100, 100]
COCO = {
    "images": [{"id": 4, "file_name": "a.jpg", "width": 200, "height": 100}, {"id": 9, "file_name": "b.png"}],
    "annotations": [
        {"id": 1, "image_id": 4, "category_id": 2, "bbox": PERSON},
        {"id": 2, "image_id": 4, "category_id": 2, "bbox": REGION, "iscrowd": 1},
        {"id": 3, "image_id": 9, "category_id": 1, "bbox": PERSON},
    ],
    "categories": [{"id": 1, "name": "dog"}, {"id": 2, "name": "Person"}],
}
ODGT = "\r\n\r\n".join(
    map(
        json.dumps,
        [
            {"ID": "a", "gtboxes": [{"tag": "person", "fbox": PERSON}, {"tag": "mask", "fbox": REGION}]},
            {"ID": "b", "gtboxes": []},
        ],
    )
)


def citypersons():
    boxes = {"a.jpg": np.array([[1, *PERSON, 0, 0, 0, 0, 0], [5, *REGION, 0, 0, 0, 0, 0]], np.int8), "b.png": []}
    cells = np.array([{"cityname": "ulm", "im_name": name, "bbs": rows} for name, rows in boxes.items()], object)
    content = io.BytesIO()
    savemat(content, {"anno_train_aligned": cells})
    return content.getvalue()


@pytest.fixture(autouse=True)
def images(workdir):
    workdir.image("train/a.jpg")
    workdir.image("b.png")


@pytest.mark.parametrize(
    ("label_format", "content"),
    [("coco", COCO), ("coco", "\ufeff" + json.dumps(COCO)), ("crowdhuman", ODGT), ("citypersons", citypersons())],
    ids=["coco", "coco-bom", "crowdhuman", "citypersons"],
)
def test_people_regions_and_empty_images(workdir, label_format, content):
    dataset = workdir.imports(label_format, workdir.file("labels", content))
    assert workdir.rows(dataset.boxes) == [(0, [-0.1, 0.1, 0.2, 0.6], None, None)]
    assert workdir.rows(dataset.ignored) == [(0, [0.5, 0, 1, 1], None)]
    assert dataset.keyframes.video.tolist() == ["a", "b"]


@pytest.mark.parametrize(
    ("label_format", "content", "message"),
    [
        ("coco", json.dumps(COCO)[:-9], "Invalid JSON"),
        ("coco", json.dumps(COCO).replace("Person", "cat"), "no category called person"),
        ("coco", json.dumps(COCO).replace('"image_id": 9', '"image_id": 8'), "annotation 3: 8"),
        ("coco", json.dumps(COCO).replace("60", "0"), "annotation 1"),
        ("crowdhuman", ODGT[:-3], "row 3"),
        ("crowdhuman", ODGT.replace("60", "NaN"), "row 1"),
        ("citypersons", "not a MATLAB file", "not CityPersons"),
    ],
)
def test_faults(workdir, label_format, content, message):
    assert message in workdir.refuses(label_format, workdir.file("labels", content))


def test_crowdhumans_reference_file(workdir, shared):
    source = shared / "scoring/crowdhuman/gt.odgt"
    lines = [json.loads(line) for line in source.read_text().splitlines()]
    workdir.image("img0.jpg", (960, 540))
    for line in lines[1:]:
        (workdir.videos / f"{line['ID']}.jpg").hardlink_to(workdir.videos / "img0.jpg")
    boxes = [box for line in lines for box in line["gtboxes"]]
    people = sum(box["tag"] == "person" and not box["extra"].get("ignore") for box in boxes)
    dataset = workdir.imports("crowdhuman", source)
    assert (len(dataset.videos), len(dataset.boxes), len(dataset.ignored)) == (120, people, len(boxes) - people)
