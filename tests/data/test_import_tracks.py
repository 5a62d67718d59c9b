"""CVAT, Label Studio, VIA, MOT and HiEve. The video is 200x100 at 10 fps, and lasts 3 s."""

import io
import zipfile
from xml.etree import ElementTree

import pytest

SELECT = "<attribute><name>{}</name><input_type>select</input_type><values>{}</values></attribute>"
CHECKBOX = "<attribute><name>{}</name><input_type>checkbox</input_type><values>false</values></attribute>"
ACTION = SELECT.format("action", "walk\nrun")


def task(name="hall.mp4", size=30, extra=""):
    sides = "<original_size><width>400</width><height>200</height></original_size>"
    return f"<task><id>{name}</id><name>my task</name><size>{size}</size>{sides}<source>{name}</source>{extra}</task>"


def cvat(tracks, labels=None, meta=None):
    declared = "".join(
        f"<label><name>{name}</name><attributes>{attributes}</attributes></label>"
        for name, attributes in (labels or {"person": ACTION}).items()
    )
    return f"<annotations><meta>{meta or task()}<labels>{declared}</labels></meta>{tracks}</annotations>"


def track(*boxes, label="person", more='id="5"'):
    return f'<track {more} label="{label}">{"".join(boxes)}</track>'


def box(frame, left=40, outside=0, rotation=0, **attributes):
    values = "".join(f'<attribute name="{name}">{value}</attribute>' for name, value in attributes.items())
    corners = f'xtl="{left}" ytl="20" xbr="{left + 40}" ybr="100" rotation="{rotation}"'
    return f'<box frame="{frame}" outside="{outside}" {corners}>{values}</box>'


def zipped(**files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


WALKER = cvat(track(box(0, action="walk"), box(20, left=120, action="run"), box(21, outside=1)))


@pytest.fixture(autouse=True)
def hall(workdir):
    workdir.video()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.xml", WALKER),
        ("a.xml", f'\ufeff\r\n<?xml version="1.0"?>{WALKER}'),
        ("a.zip", zipped(**{"annotations.xml": WALKER})),
    ],
)
def test_cvat_boxes_are_interpolated_and_attributes_hold(workdir, name, content):
    dataset = workdir.imports("cvat", workdir.file(name, content))
    assert workdir.rows(dataset.boxes) == [
        (0, [0.1, 0.1, 0.2, 0.5], 5, ["walk"]),
        (1, [0.2, 0.1, 0.3, 0.5], 5, ["walk"]),
        (2, [0.3, 0.1, 0.4, 0.5], 5, ["run"]),
    ]
    assert not dataset.manifest.multi_label


def test_cvat_gaps_and_undefined_actions(workdir):
    boxes = box(0, action="walk"), box(1, outside=1), box(5, action="__undefined__")
    dataset = workdir.imports("cvat", workdir.file("a.xml", cvat(track(*boxes))), "--interval", 0)
    assert [(row[0], row[3]) for row in workdir.rows(dataset.boxes)] == [(0, ["walk"]), (0.5, None)]


def test_cvat_outside_is_never_a_label(workdir):
    dataset = workdir.imports("cvat", workdir.file("a.xml", WALKER), "--interval", 0)
    assert (len(dataset.keyframes), dataset.boxes.seconds.max()) == (30, 2)


def test_cvat_actions_from_labels_and_ignore_regions(workdir):
    tracks = track(box(0, rotation=90), label="sit") + track(box(0), label="blur", more='id="6"')
    source = workdir.file("a.xml", cvat(tracks, {"sit": "", "stand": "", "blur": ""}))
    dataset = workdir.imports("cvat", source, "--ignore", "blur")
    assert (dataset.classes, workdir.rows(dataset.boxes)) == (
        ["sit", "stand"],
        [(0, [0.05, 0.2, 0.25, 0.4], None, ["sit"])],
    )
    assert workdir.rows(dataset.ignored) == [(0, [0.1, 0.1, 0.2, 0.5], None)]


def test_cvat_checkboxes_and_other_objects(workdir):
    tracks = track(box(0, talk="true", sit="false"), box(1, outside=1)) + track(box(0), label="car")
    source = workdir.file(
        "a.xml", cvat(tracks, {"person": CHECKBOX.format("talk") + CHECKBOX.format("sit"), "car": ""})
    )
    dataset = workdir.imports("cvat", source)
    assert (dataset.class_counts(), len(dataset.boxes), dataset.manifest.multi_label) == (
        {"talk": 1, "sit": 0},
        1,
        True,
    )


def test_cvat_projects_number_frames_on_from_task_to_task(workdir):
    workdir.video("yard.mp4")
    stepped = "<start_frame>4</start_frame><frame_filter>step=5</frame_filter>"
    meta = f"<project><tasks>{task(size=5, extra=stepped)}{task('yard.mp4')}</tasks></project>"
    tracks = track(box(9, action="run"), box(14), more='task_id="hall.mp4"') + track(
        box(29 + 10, action="run"), more='task_id="yard.mp4"'
    )
    dataset = workdir.imports("cvat", workdir.file("a.xml", cvat(tracks, meta=meta)), "--interval", 0)
    assert dataset.boxes[["video", "seconds"]].to_numpy().tolist() == [["hall", 0.9], ["hall", 1.4], ["yard", 1.0]]
    assert dataset.keyframes.query("video == 'hall'").seconds.tolist() == [0.4, 0.9, 1.4, 1.9, 2.4]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xml", '<!DOCTYPE a [<!ENTITY x "walk">]>' + WALKER, "XML entities"),
        ("a.zip", zipped(**{"annotations.xml": WALKER, "../escaped": ""}), "escapes its folder"),
        ("a.zip", zipped(**{"annotations.xml": WALKER})[:-30], "as a zip"),
        ("a.xml", WALKER[:-20], "not valid XML"),
        ("a.xml", cvat(track(box(0, action="fly"))), "Unknown class"),
        ("a.xml", cvat(track(box(3, left=float("nan"), action="run"))), "track 5, frame 3"),
        ("a.xml", cvat(track(box(0, pose="sit")), {"person": SELECT.format("pose", "sit")}), "--actions"),
        ("a.xml", cvat(track(box(0, action="run")), meta=task(size=90)), "30 frames, but 90 are labelled"),
        ("a.xml", "<annotation><object/></annotation>", "CVAT for video"),
    ],
)
def test_cvat_faults(workdir, name, content, message):
    assert message in workdir.refuses("cvat", workdir.file(name, content))


@pytest.mark.parametrize(("name", "frames"), [("video_0003", 210), ("video_0004", 180)])
def test_jaad(workdir, shared, name, frames):
    workdir.video(f"{name}.mp4", frames, rate=30, size=(64, 36))
    source = shared / f"data/cvat_jaad/{name}.xml"
    dataset, root = workdir.imports("cvat", source, "--interval", 0), ElementTree.parse(source)
    actions = [one.text for one in root.iterfind(".//box/attribute[@name='action']")]
    assert (len(dataset.keyframes), len(dataset.boxes)) == (frames, len(root.findall(".//box")))
    assert dataset.class_counts() == {action: actions.count(action) for action in ("standing", "walking")}
    assert dataset.boxes.actions.notna().sum() == len(actions) < len(dataset.boxes)


def label_studio(*points, frames=72, **more):
    sequence = [{"frame": n, "enabled": on, "x": x, "y": 20, "width": 10, "height": 50} for n, on, x in points]
    value = {"labels": ["walk"], "framesCount": frames, "duration": 3.0, "sequence": sequence}
    done = {"result": [{"id": "r", "type": "videorectangle", "value": value}]}
    return [
        {"data": {"video": "/data/upload/1/0a1b2c3d-hall.mp4"}, "annotations": [done, {"was_cancelled": True}], **more}
    ]


def test_label_studio_counts_frames_at_its_own_rate(workdir):
    source = workdir.file("a.json", label_studio((1, True, 10), (25, False, 30), (61, True, 50)))
    dataset = workdir.imports("label-studio", source, "--interval", 0.5)
    assert [(row[0], row[1][0]) for row in workdir.rows(dataset.boxes)] == [(0, 0.1), (0.5, 0.2), (1, 0.3), (2.5, 0.5)]
    assert (len(dataset.keyframes), dataset.videos.video.tolist(), dataset.classes) == (6, ["hall"], ["walk"])
    dataset = workdir.imports("label-studio", workdir.file("b.json", label_studio((31, True, 10), frames=90)))
    assert dataset.boxes.seconds.tolist() == [1, 2]


def test_label_studio_choices_for_a_region(workdir):
    tasks = label_studio((1, False, 10))
    results = tasks[0]["annotations"][0]["result"]
    results[0]["value"]["labels"] = ["Person"]
    results.append({"id": "r", "type": "choices", "value": {"choices": ["run"]}})
    assert workdir.imports("label-studio", workdir.file("a.json", tasks)).class_counts() == {"run": 1}


def test_label_studio_faults(workdir):
    assert "past the end" in workdir.refuses("label-studio", workdir.file("a.json", label_studio((999, True, 10))))
    assert "not a Label Studio export" in workdir.refuses("label-studio", workdir.file("a.json", ["hall.mp4"]))


def via(regions, name="hall.mp4", kind=4):
    options = {"aname": "doing", "anchor_id": "FILE1_Z1_XY1", "type": 2, "options": {"0": "walk", "1": "talk"}}
    metadata = {f"r{n}": {"vid": 1, "z": z, "xy": xy, "av": {"1": chosen}} for n, (z, xy, chosen) in enumerate(regions)}
    files = {"file": {"1": {"fname": name, "type": kind}}, "view": {"1": {"fid_list": [1]}}}
    return {"attribute": {"1": options}, **files, "metadata": metadata}


def test_via(workdir):
    regions = [([2.0], [2, 20, 10, 40, 50], "0,1"), ([2.03], [2, 100, 10, 40, 50], ""), ([0, 1], [], "0")]
    assert workdir.rows(workdir.imports("via", workdir.file("a.json", via(regions))).boxes) == [
        (2, [0.1, 0.1, 0.3, 0.6], None, ["walk", "talk"]),
        (2, [0.5, 0.1, 0.7, 0.6], None, []),
    ]
    assert "Unknown class" in workdir.refuses("via", workdir.file("a.json", via([([1], [2, 1, 1, 5, 5], "7")])))


def test_via_switches_and_choices_that_were_never_made(workdir):
    project = via([([1], [2, 1, 1, 5, 5], "1"), ([2], [2, 1, 1, 5, 5], "")])
    project["attribute"] = {
        key: {"aname": name, "type": 3, "options": {"0": "No", "1": "Yes"}}
        for key, name in [("1", "smoking"), ("2", "phoning")]
    }
    dataset = workdir.imports("via", workdir.file("a.json", project))
    assert (dataset.classes, [row[3] for row in workdir.rows(dataset.boxes)]) == (
        ["smoking", "phoning"],
        [["smoking"], None],
    )


def test_via_on_extracted_frames(workdir):
    source = workdir.file("a.json", via([([], [2, 20, 10, 40, 50], "1")], "hall_000061.jpg", kind=2))
    assert "--stills" in workdir.refuses("via", source)
    assert workdir.rows(workdir.imports("via", source, "--fps", 30).boxes) == [
        (2, [0.1, 0.1, 0.3, 0.6], None, ["talk"])
    ]


MOT = "1,3,20,10,40,50,1,1,0.8\n1,4,0,0,20,10,0,1,1\n1,5,0,0,40,10,1,7,1\n1,6,0,0,9,9,1,3,1\n"
MOT += "2,3,22,10,40,50,1,1,1\n11,3,40,10,40,50,1,1,1\n"


@pytest.mark.parametrize(
    "text",
    [
        MOT,
        "frame,id,bb_left,bb_top,bb_width,bb_height,conf,class,visibility\r\n" + MOT.replace("\n", "\r\n"),
        MOT.replace(",", " "),
        MOT.replace(",", ";").replace(".", ","),
        "0,3,20,10,40,50,1,-1,-1,-1\n0,4,0,0,20,10,0,-1,-1,-1\n0,5,0,0,40,10,0,5.5,7,0\n10,3,40,10,40,50,1,3,3,0",
    ],
)
def test_mot(workdir, text):
    dataset = workdir.imports("mot", workdir.file("hall/gt/gt.txt", text))
    assert workdir.rows(dataset.boxes) == [(0, [0.1, 0.1, 0.3, 0.6], 3, None), (1, [0.2, 0.1, 0.4, 0.6], 3, None)]
    assert (dataset.ignored.track.tolist(), dataset.classes) == ([4, 5], [])


def test_a_file_with_a_common_name_labels_the_video_of_that_name(workdir):
    workdir.video("val.mp4")
    dataset = workdir.imports("mot", workdir.file("val.txt", MOT))
    assert dataset.videos.video.tolist() == ["val"]


def test_mot_frames_between_sparse_labels_are_not_empty(workdir):
    source = workdir.file("hall.txt", "".join(f"{frame},1,20,10,40,50\n" for frame in (1, 8, 15, 22, 29)))
    dataset = workdir.imports("mot", source)
    assert dataset.keyframes.seconds.tolist() == dataset.boxes.seconds.tolist() == [0, 1.4, 2.1]
    workdir.file("seqinfo.ini", "[Sequence]\nframeRate=5\nseqLength=15\n")
    assert "30 frames, but 15 are labelled" in workdir.refuses("mot", source)


def test_mot_sequences_of_frames(workdir):
    for number in range(12):
        workdir.image(f"MOT-02/img1/{number + 1:06}.jpg")
    workdir.file("my videos/MOT-02/gt/gt.txt", MOT)
    workdir.file("my videos/MOT-02/seqinfo.ini", "[Sequence]\nname=MOT-02\nframeRate=5\nseqLength=12\n")
    assert workdir.imports("mot", workdir.videos).boxes.seconds.tolist() == [0, 2]


def test_pets(workdir, shared):
    folder = shared / "data/pets2009"
    (workdir.videos / "S2L1.avi").symlink_to(folder / "S2L1.avi")
    dataset = workdir.imports("mot", folder / "gt.txt", "--interval", 0)
    assert (len(dataset.keyframes), len(dataset.boxes), dataset.boxes.track.nunique()) == (795, 4650, 19)
    assert [dataset.boxes.x1[0], dataset.boxes.seconds.max()] == pytest.approx([499.2 / 768, 79.4])


def test_hie(workdir):
    corners = {"xmin": "20", "ymin": "10", "xmax": "60", "ymax": "60"}
    tags = "".join(f"<{name}>{value}</{name}>" for name, value in corners.items())
    xml = "<annotation><object><name>P-7</name><action>{}</action><bndbox>" + tags + "</bndbox></object></annotation>"
    workdir.file("labels/hall/000000.xml", xml.format("Walking_Alone"))
    workdir.file("labels/hall/000001.xml", xml.format(""))
    people = [
        {"name": "P-7", "action": "queuing", "bndbox": corners},
        {"name": "P-8", "difficult": "1", "bndbox": corners},
    ]
    workdir.file(
        "labels/hall/000020.xml", {"annotation": {"size": {"width": "200", "height": "100"}, "object": people}}
    )
    dataset = workdir.imports("hie", workdir.root / "labels")
    assert [(row[0], *row[2:]) for row in workdir.rows(dataset.boxes)] == [
        (0, 7, ["walking-alone"]),
        (2, 7, ["queuing"]),
    ]
    assert (dataset.ignored.track.tolist(), len(dataset.keyframes), dataset.manifest.classes["queuing"]) == ([8], 2, 8)

    workdir.file("labels/hall/000000.xml", xml.format("strolling"))
    assert "000000.xml: person P-7: strolling" in workdir.refuses("hie", workdir.root / "labels")
    assert workdir.imports("hie", workdir.root / "labels", "--rename", "strolling=riding").class_counts()["riding"] == 1
