"""Files that fit a format's layout but mean something else. The video is 3 s of 200x100 at 10 fps."""

import pytest
from test_import_exports import frames, job, walker
from test_import_tracks import box, cvat, task, track

from actorlab.core.errors import UserError
from actorlab.data.reading.label_maps import read_label_map


@pytest.fixture(autouse=True)
def hall(workdir):
    workdir.video()


def coco(images, bbox=(10, 10, 30, 60), **more):
    """`images` has the video, the frame_id and the file name of each."""
    return {
        "videos": [{"id": name, "name": name} for name in ("hall", "yard")],
        "images": [{"id": n, "video_id": v, "frame_id": f, "file_name": name} for n, (v, f, name) in enumerate(images)],
        "annotations": [{"image_id": n, "category_id": 1, "bbox": bbox, **more} for n in range(len(images))],
        "categories": [{"id": 1, "name": "person"}],
    }


@pytest.mark.parametrize("lefts", [(150, 150), (10, 20, 30)])
def test_mot_with_corners_is_asked_about(workdir, lefts):
    source = workdir.file("hall.txt", "".join(f"{n},1,{x},10,{x + 30},80,1,3,2.5,0\n" for n, x in enumerate(lefts, 1)))
    with pytest.raises(UserError, match="--columns frame,id,x1,y1,x2,y2`"):
        workdir.reads("mot", source)
    for titles, right in (("x1,y1,x2,y2", lefts[0] + 30), ("x,y,w,h", 2 * lefts[0] + 30)):
        columns = f"frame,id,{titles}".split(",")
        assert workdir.reads("mot", source, columns=columns).boxes.x2[0] == pytest.approx(right / 200)


def test_coco_with_corners_is_refused_unless_the_area_agrees(workdir):
    images, bbox = [("hall", 0, "0.jpg"), ("hall", 1, "1.jpg")], (100, 20, 190, 95)
    with pytest.raises(UserError, match="bottom right corner"):
        workdir.reads("coco", workdir.file("a.json", coco(images, bbox)))
    assert len(workdir.reads("coco", workdir.file("a.json", coco(images, bbox, area=190 * 95))).boxes) == 2


@pytest.mark.parametrize(
    ("label_format", "content"), [("mot", "1,1,.1,.1,.3,.6\n"), ("coco", coco([("hall", 0, "0.jpg")], [0.1] * 4))]
)
def test_fractions_are_not_read_as_pixels(workdir, label_format, content):
    with pytest.raises(UserError, match="fractions of the picture"):
        workdir.reads(label_format, workdir.file("hall.txt", content))


def test_mot_with_a_detectors_class_ids(workdir):
    source = workdir.file("hall.txt", "".join(f"1,{n},{50 * n},10,20,60,1,{n},1\n" for n in range(3)))
    with pytest.raises(UserError, match="--people 0"):
        workdir.reads("mot", source)
    dataset = workdir.reads("mot", source, people=["0"])
    assert (dataset.boxes.track.tolist(), len(dataset.ignored)) == ([0], 0)


@pytest.mark.parametrize("title", ["label", "Category", "type"])
def test_a_table_that_says_what_each_box_is(workdir, title):
    rows = "hall,1,.1,.1,.3,.9,person,walk\nhall,1,.5,.1,.9,.9,car,park\nhall,1,.4,.1,.5,.9,crowd,\n"
    dataset = workdir.reads("ava", workdir.zip("a.zip", {"a.txt": f"video,time,x1,y1,x2,y2,{title},action\n{rows}"}))
    assert (dataset.classes, dataset.boxes.x1.tolist(), len(dataset.ignored)) == (["walk"], [pytest.approx(0.1)], 1)


def test_a_table_with_cars_and_no_label_called_person(workdir):
    rows = "video,time,x1,y1,x2,y2,label,action\nhall,1,.1,.1,.3,.9,nurse,walk\nhall,1,.5,.1,.9,.9,car,\n"
    assert len(workdir.reads("ava", workdir.file("a.csv", rows)).boxes) == 1


@pytest.mark.parametrize(
    "content",
    [[[2, "run"]], {"2": {"name": "run"}}, {"run": {"id": 2}}, [{"id": 2, "label": "run"}], {"label_map": {"run": 2}}],
)
def test_label_maps_in_json(workdir, content):
    assert read_label_map(workdir.file("map.json", content)).names == {2: "run"}


@pytest.mark.parametrize("cell", ["walk|talk", "1;2", "\"['walk', 'talk']\""])
def test_several_actions_in_a_cell_are_not_one_class(workdir, cell):
    with pytest.raises(UserError, match="several actions"):
        workdir.reads("ava", workdir.file("a.csv", f"hall,1,.1,.1,.3,.9,walk\nhall,2,.1,.1,.3,.9,{cell}\n"))


@pytest.mark.parametrize("point", [" .5 .4 2", " .5 .4"])
def test_yolo_poses_without_their_yaml(workdir, point):
    lines = f"0 .5 .5 .2 .6{point * 17}\n" * 2
    dataset = workdir.reads("yolo", workdir.zip("hall.zip", {"frame_000000.txt": lines, "classes.txt": "person"}))
    assert workdir.rows(dataset.boxes)[0] == (0, [0.4, 0.2, 0.6, 0.8], None, None)


@pytest.mark.parametrize("lines", ["0 .6 .1 .8 .9\n0 .7 .2 .95 .9", "0 .6 .1 .2 .8\n0 .1 .2 .2 .7"])
def test_yolo_boxes_that_start_at_a_corner(workdir, lines):
    with pytest.raises(UserError, match="not the centre"):
        workdir.reads("yolo", workdir.zip("hall.zip", {"frame_000000.txt": lines, "classes.txt": "person"}))


def test_coco_pictures_that_are_numbered_across_videos(workdir):
    workdir.video("yard.mp4")
    images = [("hall", 0, "0.jpg"), ("hall", 1, "1.jpg"), ("yard", 0, "2.jpg"), ("yard", 1, "3.jpg")]
    assert frames(workdir.reads("coco", workdir.file("a.json", coco(images))).boxes) == [0, 1, 0, 1]


def test_coco_frames_that_may_count_from_0_or_1(workdir):
    source = workdir.file("a.json", coco([("hall", 10, "10.jpg"), ("hall", 20, "20.jpg")]))
    with pytest.raises(UserError, match="--first-frame"):
        workdir.reads("coco", source)
    assert frames(workdir.reads("coco", source, first_frame=0).boxes) == [10, 20]


@pytest.mark.parametrize(
    ("labels", "choices", "actions"),
    [
        (["person"], {"action": "walk", "gender": "male"}, ["walk"]),
        (["person"], {"smoking": "Yes", "calling": "No", "occluded": "Yes"}, ["smoking"]),
        (["helmet", "person", "walk"], {}, ["walk"]),
    ],
)
def test_label_studio_labels_and_choices_that_are_not_actions(workdir, labels, choices, actions):
    point = {"frame": 1, "enabled": False, "x": 10, "y": 10, "width": 10, "height": 10}
    result = [{"id": "r", "type": "videorectangle", "value": {"labels": labels, "sequence": [point]}}]
    result += [{"id": "r", "type": "choices", "from_name": n, "value": {"choices": [v]}} for n, v in choices.items()]
    source = workdir.file(
        "a.json", {"data": {"url": "s3://films/hall.mp4", "camera": "a"}, "annotations": [{"result": result}]}
    )
    dataset = workdir.reads("label-studio", source)
    assert (dataset.classes, workdir.rows(dataset.boxes)[0][3]) == (actions, actions)


def test_cvat_deleted_frames_from_a_backup(workdir):
    content = {"task.json": {"name": "my task", "data": {"deleted_frames": [3, 4]}}, "annotations.json": []}
    with pytest.raises(UserError, match="is a backup"):
        workdir.reads("cvat", workdir.zip("labels/backup.zip", content))
    meta = task(size=6, extra="<start_frame>2</start_frame><frame_filter>step=2</frame_filter>")
    workdir.file("labels/a.xml", cvat(walker(2, 4), meta=meta))
    assert frames(workdir.reads("cvat", workdir.root / "labels").keyframes) == [2, 4, 6, 12]


def test_cvat_deleted_frames_from_a_jobs_metadata(workdir):
    meta = job(10, 5).replace("</job>", "<segments><segment><start>10</start></segment></segments></job>")
    files = {"annotations.xml": cvat(walker(10, 11), meta=meta), "meta.json": {"deleted_frames": [3, 13]}}
    assert frames(workdir.reads("cvat", workdir.zip("hall.zip", files)).keyframes) == [10, 11, 12, 14]


def test_cvat_frames_after_an_open_track_stops_were_deleted(workdir):
    boxes = [box(n, action="walk").replace("<box", f'<box keyframe="{int(n == 0)}"') for n in range(3)]
    assert frames(workdir.reads("cvat", workdir.file("a.xml", cvat(track(*boxes)))).keyframes) == [0, 1, 2]
