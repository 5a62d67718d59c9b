"""Every format gives its labels the same roles. Each writer draws a box for each label on the video's first frame."""

import pickle

import pytest
from test_import_tracks import CHECKBOX, SELECT, box, cvat, task, track

from actorlab.core.errors import UserError


def as_cvat(workdir, labels):
    tracks = [track(box(0, left=50 * n), label=name, more=f'id="{n}"') for n, name in enumerate(labels)]
    return workdir.file("a.xml", cvat("".join(tracks), dict.fromkeys(labels, ""), task(size=3)))


def as_label_studio(workdir, labels):
    point = {"frame": 1, "enabled": False, "x": 10, "y": 10, "width": 10, "height": 10}
    result = [{"type": "videorectangle", "value": {"labels": [name], "sequence": [point]}} for name in labels]
    return workdir.file("a.json", {"data": {"video": "hall.mp4"}, "annotations": [{"result": result}]})


def as_mot(workdir, labels):
    rows = "".join(f"1,{n},10,10,20,20,1,{n},1\n" for n in range(1, len(labels) + 1))
    return workdir.zip("hall.zip", {"gt/gt.txt": rows, "gt/labels.txt": "\n".join(labels)})


def as_yolo(workdir, labels):
    rows = "".join(f"{n} .5 .5 .2 .2\n" for n in range(len(labels)))
    return workdir.zip("hall.zip", {"obj_train_data/frame_000000.txt": rows, "obj.names": "\n".join(labels)})


def as_via(workdir, labels):
    kind = {"aname": "kind", "type": 3, "options": dict(enumerate(labels))}
    regions = {n: {"vid": 1, "z": [0], "xy": [2, 10, 10, 20, 20], "av": {1: n}} for n in range(len(labels))}
    files = {"file": {1: {"fname": "hall.mp4", "type": 4}}, "view": {1: {"fid_list": [1]}}}
    return workdir.file("a.json", {"attribute": {1: kind}, **files, "metadata": regions})


def as_coco(workdir, labels):
    boxes = [{"image_id": 1, "category_id": n, "bbox": [10, 10, 20, 20]} for n in range(len(labels))]
    categories = [{"id": n, "name": name} for n, name in enumerate(labels)]
    images = [{"id": 1, "file_name": "frame_000000.png"}]
    return workdir.file("hall.json", {"images": images, "annotations": boxes, "categories": categories})


def as_ava(workdir, labels):
    return workdir.file("a.csv", "".join(f"hall,0,0.{n},.1,.9,.9,{name}\n" for n, name in enumerate(labels)))


def as_tubes(workdir, labels):
    tubes = {"hall": {n: [[[1, 10, 10, 20, 20]]] for n in range(len(labels))}}
    content = {"labels": labels, "gttubes": tubes, "nframes": {"hall": 3}, "resolution": {"hall": (100, 200)}}
    return workdir.file("a.pkl", pickle.dumps(content))


TOOLS = {"cvat": as_cvat, "label-studio": as_label_studio, "mot": as_mot, "yolo": as_yolo, "via": as_via}
WRITERS = TOOLS | {"coco": as_coco, "ava": as_ava, "tubes": as_tubes}


@pytest.fixture(autouse=True)
def hall(workdir):
    workdir.video(frames=3)


def actions_in(dataset):
    return [list(names) if isinstance(names, list) else None for names in dataset.boxes.actions]


@pytest.mark.parametrize("label_format", WRITERS)
def test_other_objects_are_named_and_are_neither_people_nor_actions(workdir, caplog, label_format):
    dataset = workdir.reads(label_format, WRITERS[label_format](workdir, ["person", "car"]))
    assert (actions_in(dataset), dataset.classes, len(dataset.ignored)) == ([None], [], 0)
    assert "labelled car (1)" in caplog.text


@pytest.mark.parametrize("label_format", WRITERS)
def test_the_user_says_which_labels_are_people(workdir, label_format):
    source = WRITERS[label_format](workdir, ["person", "fall", "kiosk", "blur"])
    dataset = workdir.reads(label_format, source, people=["person", "fall"], ignore=["blur"])
    assert (actions_in(dataset), dataset.classes, len(dataset.ignored)) == ([[], ["fall"]], ["fall"], 1)
    with pytest.raises(UserError, match=r"--people names \['persn'\]"):
        workdir.reads(label_format, source, people=["persn"])


@pytest.mark.parametrize("label_format", TOOLS)
def test_a_label_that_may_be_an_action_or_an_object_is_asked_about(workdir, label_format):
    with pytest.raises(UserError, match=r"`--people person`.*`--people person --people fall`"):
        workdir.reads(label_format, TOOLS[label_format](workdir, ["person", "fall"]))


@pytest.mark.parametrize(
    ("labels", "options", "actions"),
    [
        (["walk", "run", "truck"], {}, [["walk"], ["run"]]),
        (["nurse", "kiosk"], {"people": ["nurse"]}, [None]),
        (["fall", "kiosk"], {"people": ["fall"], "actions": ["label"]}, [["fall"]]),
        (["nurse", "patient"], {"actions": ["none"]}, [None, None]),
        (["Man", "Woman"], {}, [None, None]),
        (["person", "toaster", "car", "bus", "dog", "cat", "chair"], {}, [None]),
    ],
)
def test_when_labels_are_actions(workdir, labels, options, actions):
    assert actions_in(workdir.reads("cvat", as_cvat(workdir, labels), **options)) == actions


def test_only_a_persons_attributes_are_actions(workdir, caplog):
    labels = {"person": CHECKBOX.format("talk") + CHECKBOX.format("truncated"), "car": SELECT.format("action", "park")}
    tracks = track(box(0, talk="true", truncated="true")) + track(box(0, action="park"), label="car")
    dataset = workdir.reads("cvat", workdir.file("a.xml", cvat(tracks, labels, task(size=3))))
    assert (dataset.class_counts(), len(dataset.boxes)) == ({"talk": 1}, 1)
    assert "attribute truncated (1)" in caplog.text


def test_a_coco_image_with_only_an_unknown_category_does_not_say_that_nobody_is_there(workdir):
    labels = ["person", "fallen", "car"]
    images = [{"id": n, "file_name": f"{name}.png"} for n, name in enumerate(labels)]
    boxes = [{"image_id": n, "category_id": n, "bbox": [10, 10, 20, 20]} for n in range(3)]
    content = {
        "images": images,
        "annotations": boxes,
        "categories": [{"id": n, "name": x} for n, x in enumerate(labels)],
    }
    for name in labels:
        workdir.image(f"{name}.png")
    assert workdir.reads("coco", workdir.file("a.json", content)).keyframes.video.tolist() == ["car", "person"]


@pytest.mark.slow
def test_coco_categories_that_may_be_people(workdir):
    assert len(workdir.imports("coco", as_coco(workdir, ["staff", "car"]), "--rename", "staff=person").boxes) == 1
    assert len(workdir.reads("coco", as_coco(workdir, ["people", "car"])).boxes) == 1
    with pytest.raises(UserError, match="--people"):
        workdir.reads("coco", as_coco(workdir, ["kiosk", "car"]))
