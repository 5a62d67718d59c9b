"""What CVAT and Label Studio really write, and zips and folders of exports. The video is 3 s of 200x100 at 10 fps."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_import_tracks import ACTION, box, cvat, task, track

from actorlab.core.errors import UserError
from actorlab.data.geometry import rotated_bounds
from actorlab.data.importers.label_studio import _stated_rate, _Value


@pytest.fixture
def hall(workdir):
    workdir.video()
    return workdir


def frames(table):
    return [round(seconds * 10) for seconds in table.seconds]


def job(start, size):
    sides = "<original_size><width>400</width><height>200</height></original_size>"
    return f"<job><id>{start}</id><size>{size}</size><start_frame>{start}</start_frame></job>{sides}"


def walker(*numbers, left=40, more='id="0"'):
    return track(*(box(n, left=left, action="walk") for n in numbers), more=more)


def test_cvat_frames_that_every_track_skips_were_deleted(hall):
    tracks = walker(0, 1, 2, 5, 6, 7) + walker(0, 1, 2, 5, 6, left=200, more='id="1"')
    dataset = hall.reads("cvat", hall.file("a.xml", cvat(tracks, meta=task(size=10))))
    assert frames(dataset.keyframes) == [0, 1, 2, 5, 6, 7, 8, 9]
    assert (frames(dataset.boxes), len(dataset.ignored)) == ([0, 0, 1, 1, 2, 2, 5, 5, 6, 6, 7], 0)


def test_cvat_a_gap_in_one_track_invents_no_boxes(hall):
    tracks = walker(0, 1, 2, 4, 5) + walker(2, 3, 4, left=200, more='id="1"')
    dataset = hall.reads("cvat", hall.file("a.xml", cvat(tracks)))
    assert (frames(dataset.boxes.query("track == 0")), frames(dataset.ignored)) == ([0, 1, 2, 4, 5], [3])


def test_cvat_keyframes_without_a_closing_box_hold_to_the_end(hall):
    assert frames(hall.reads("cvat", hall.file("a.xml", cvat(walker(20, 25)))).boxes) == list(range(20, 30))


def test_cvat_shapes_that_are_not_boxes_never_say_that_nobody_is_there(hall, caplog):
    skeleton = '<skeleton frame="{}"><points label="1" outside="0" points="50,30"/></skeleton>'
    tracks = track(box(0), box(1), box(2, outside=1), label="wave")
    tracks += track(skeleton.format(1), skeleton.format(2), label="pose")
    tracks += track('<polygon frame="0" outside="0" points="200,20;240,20;220,100"/>', label="wave")
    dataset = hall.reads("cvat", hall.file("a.xml", cvat(tracks, {"wave": "", "pose": ""}, task(size=4))))
    assert (dataset.classes, frames(dataset.keyframes), frames(dataset.boxes)) == (["wave"], [0, 1, 3], [0, 1])
    assert hall.rows(dataset.ignored) == [(0, [0.5, 0.1, 0.6, 0.5], None)]
    assert "skeleton shapes labelled pose (2)" in caplog.text


def test_cvat_jobs_of_one_video_are_joined(hall):
    hall.video("yard.mp4")
    hall.zip("jobs/hall/job_1.zip", {"annotations.xml": cvat(walker(*range(6)), meta=job(0, 6))})
    second = walker(4, 5, 6, 7, left=42) + walker(5, 6, left=200, more='id="1"')
    hall.file("jobs/hall_job2.xml", cvat(second, meta=job(4, 4)))
    hall.file("jobs/yard (1).xml", cvat(track(box(0), label="sit"), {"sit": ""}, job(0, 1)).replace("sit", "person"))
    dataset = hall.reads("cvat", hall.root / "jobs")
    tracks = {number: frames(rows) for number, rows in dataset.boxes.query("video == 'hall'").groupby("track")}
    assert tracks == {0: [0, 1, 2, 3, 4, 5], 1: [6, 7], 2: [5, 6]}
    assert dataset.videos.labelled.tolist() == [["walk", "run"], []]


def test_cvat_for_images_of_a_video(hall):
    drawn = '<box label="person" xtl="80" ytl="100" xbr="40" ybr="20"><attribute name="action">run</attribute></box>'
    contents = {0: "", 1: drawn, 3: '<tag label="fall"/>', 4: ""}
    images = "".join(f'<image id="{n}" name="frame_{n:06}">{inner}</image>' for n, inner in contents.items())
    dataset = hall.reads("cvat", hall.file("a.xml", cvat(images, {"person": ACTION}, task(size=5))))
    assert frames(dataset.keyframes) == [0, 1, 4]
    assert hall.rows(dataset.boxes) == [(0.1, [0.1, 0.1, 0.2, 0.5], None, ["run"])]


def test_messages_name_the_file_in_the_zip_and_an_editors_line(hall):
    source = hall.zip("a.zip", {"in/a.xml": '\n\n<?xml version="1.0"?>\n<annotations>\n<meta>\n</annotations>'})
    with pytest.raises(UserError, match=f"^{source}/in/a.xml is not valid XML: .*line 6"):
        hall.reads("cvat", source)


POINT = {"frame": 1, "enabled": False, "x": 10, "y": 20, "width": 10, "height": 50}
VALUE = {"labels": ["walk"], "framesCount": 30, "duration": 3.0, "sequence": [POINT]}
RESULT = [{"id": "r", "type": "videorectangle", "value": VALUE}]
DATA = {"video": "/data/upload/1/hall.mp4"}


@pytest.mark.parametrize(
    "content",
    [
        {"data": DATA, "annotations": [{"result": RESULT}]},
        {"id": 3, "result": RESULT, "task": {"id": 1, "data": DATA}},
        [
            DATA | {"id": 1, "annotation_id": 2, "updated_at": "2025-02", "box": [VALUE]},
            DATA | {"id": 1, "annotation_id": 1, "updated_at": "2025-01", "box": [VALUE | {"labels": ["run"]}]},
            {"video": "yard.mp4", "id": 2, "annotation_id": None, "annotator": ""},
        ],
    ],
    ids=["one task", "from a storage", "JSON-MIN"],
)
def test_label_studio_forms(hall, content):
    dataset = hall.reads("label-studio", hall.zip("a.zip", {"1.json": content, "__MACOSX/._1.json": "\0"}))
    assert hall.rows(dataset.boxes) == [(0, [0.1, 0.2, 0.2, 0.7], 0, ["walk"])]


@pytest.mark.parametrize(
    ("change", "corners"),
    [({"y": 70, "height": -50}, [0.1, 0.2, 0.2, 0.7]), ({"x": 50, "rotation": 90}, [0.25, 0.2, 0.5, 0.4])],
)
def test_label_studio_boxes_dragged_up_or_rotated(hall, change, corners):
    source = hall.file("a.json", DATA | {"box": [VALUE | {"sequence": [POINT | change]}]})
    assert hall.rows(hall.reads("label-studio", source).boxes)[0][1] == corners


def test_label_studio_timelines_never_say_that_nobody_is_there(hall, caplog):
    hall.video("yard.mp4")
    timeline = {"type": "timelinelabels", "value": {"ranges": [{"start": 1, "end": 28}], "timelinelabels": ["run"]}}
    tasks = [
        {"data": DATA, "annotations": [{"result": [*RESULT, timeline]}]},
        {"data": {"video": "yard.mp4"}, "annotations": [{"result": [timeline]}]},
    ]
    dataset = hall.reads("label-studio", hall.file("a.json", tasks))
    assert (dataset.videos.video.tolist(), frames(dataset.keyframes), dataset.classes) == (
        ["hall"],
        [0, 28, 29],
        ["walk"],
    )
    assert "timeline labels run (2)" in caplog.text


@given(st.sampled_from([24, 25, 29.97, 30, 30000 / 1001, 23.976, 59.94, 12.5]), st.integers(1, 10**5), st.booleans())
def test_label_studios_rate_is_that_of_its_times(rate, frame, has_length):
    length = {"framesCount": frame + 9, "duration": (frame + 8.5) / rate} if has_length else {}
    points = [POINT | {"frame": n, "time": n / rate} for n in (frame, frame + 7)]
    assert _stated_rate([_Value(sequence=points, **length)]) == pytest.approx(rate, rel=1e-5)


@pytest.mark.parametrize(
    ("value", "rate"),
    [
        ({"sequence": [POINT | {"frame": 91, "time": 3.0}]}, 30),
        ({"sequence": [POINT | {"frame": 1, "time": 0.04}, POINT | {"frame": 25, "time": 1.04}]}, 24),
        ({"framesCount": 120, "duration": 4.004}, 29.97),
        ({"framesCount": 131, "duration": 5.425}, 24),
    ],
)
def test_label_studios_rate_from_less(value, rate):
    assert _stated_rate([_Value(**value)]) == rate


@given(st.floats(1, 99), st.floats(1, 99), st.floats(-720, 720))
def test_a_rotated_box_is_enclosed_tightly(width, height, degrees):
    cos, sin = abs(math.cos(math.radians(degrees))), abs(math.sin(math.radians(degrees)))
    size = np.array([width * cos + height * sin, width * sin + height * cos])
    centre = np.array([width, height]) / 2
    assert rotated_bounds((0, 0, width, height), degrees) == pytest.approx(
        [*centre - size / 2, *centre + size / 2], abs=1e-9
    )
