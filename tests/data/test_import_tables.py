"""Tables that are like AVA's or MOT's, and label maps. The video is 3 s of 200x100 at 10 fps."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actorlab.core.errors import UserError
from actorlab.data.importers.ava import TRACK, read_ava_rows
from actorlab.data.reading.label_maps import read_label_map

WALKER = [(1, [0.1, 0.2, 0.3, 0.8], None, ["walk"])]


@pytest.fixture
def table(workdir):
    workdir.video()
    return lambda text, label_format="ava", **options: workdir.reads(
        label_format, workdir.file("hall.csv", text), **options
    )


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("hall,1,20,20,60,80,walk", {}),
        ("hall,1,40,40,120,160,walk", {"size": "400x200"}),
        ("hall,1,10,20,30,80,walk", {"units": "percent"}),
        ("video,time,x,y,w,h,label\nhall,1,.1,.2,.2,.6,walk", {}),
        ("video,time,x_center,y_center,width,height,label\nhall,1,.2,.5,.2,.6,walk", {}),
        ("label,video,frame_id,left,top,width,height\nwalk,hall,11,60,80,-40,-60", {"first_frame": 1}),
        ("hall,10,.1,.2,.2,.6,walk", {"columns": "video frame x y w h action".split(), "first_frame": 0}),  # noqa: SIM905
        ("video,frame,time,width,height,xmin,ymin,xmax,ymax,class\nhall,7,1,200,100,20,20,60,80,walk", {}),
    ],
)
def test_frames_pixels_and_sizes(workdir, table, text, options):
    assert workdir.rows(table(text, **options).boxes) == WALKER


@pytest.mark.parametrize(("frames", "seconds"), [((0, 10), [0, 1]), ((11, 30), [1, 2.9])])
def test_frames_that_show_where_they_start(table, frames, seconds):
    text = "video,frame,x1,y1,x2,y2\n" + "".join(f"hall,{frame},.1,.2,.3,.8\n" for frame in frames)
    assert table(text).boxes.seconds.tolist() == seconds


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("video,frame,x1,y1,x2,y2,action\nhall,10,.1,.2,.3,.8,walk", "--first-frame 0 or 1"),
        ("hall,10,.1,.2,.3,.8,walk\nhall,20,.1,.2,.3,.8,walk", "frame numbers"),
        ("hall,1,.4,.05,.45,.9,walk\nhall,2,.8,.4,.15,.5,walk", "width and a height"),
        ("hall,1,.9,.5,.2,.9,walk", "width and a height"),
        ("hall,1,.1,.9,.5,.8,walk\nhall,2,.7,.9,.5,.9,walk\nhall,0,.1,.2,.5,.9,walk", "another order"),
        ("hall,1,300,200,400,380,walk\nhall,2,300,200,400,380,walk", "--size"),
        ("Film,Bild,links,oben,Breite,Höhe,Tat\nhall,1,.1,.2,.3,.8,walk", "no video column"),
        ("video,ms,x1,y1,x2,y2,action\nhall,1,.1,.2,.3,.8,walk", "no seconds column"),
        (
            "\n# note\nhall,0,.1,.1,.3,.8,walk,5\n\nhall,0,.2,.1,.4,.8,walk,5",
            "(?s)row 3: person 5.*row 5.*--drop-person",
        ),
    ],
)
def test_two_readings_are_asked_about(table, text, message):
    with pytest.raises(UserError, match=message):
        table(text)


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from(["", "Labels", "# a note"]), max_size=3),
    st.sampled_from([[], ["video,time,x1,y1,x2,y2,action"]]),
    st.lists(st.sampled_from(["", "# a note", "hall,2", "hall,1,.1,.2,.3,.8,1", "hall,1,.1,.2,.3,.8,1,0"]), max_size=9),
    st.sampled_from(["hall,9,.1,x,.3,.8,1", "hall,9,.1"]),
    st.sampled_from(",; "),
    st.sampled_from(["\n", "\r\n", "\r", "\r\r\n"]),
)
def test_a_fault_has_its_line_number(tmp_path_factory, titles, header, rows, bad, separator, ending):
    lines = [*titles, *header, "hall,0,.1,.2,.3,.8,1", *rows, bad]
    path = tmp_path_factory.getbasetemp() / "lines.csv"
    path.write_bytes("".join(line.replace(",", separator) + ending for line in lines).encode())
    assert [problem.row for problem in read_ava_rows(path, TRACK)[1]] == [len(lines)]


@pytest.mark.parametrize("suffix", [".mxf", ".asf", ".vob", ".h264"])
def test_videos_in_other_containers_are_found(workdir, suffix):
    workdir.video(f"hall{suffix}", rate=25)
    dataset = workdir.reads("ava", workdir.file("a.csv", "hall,1,.1,.2,.3,.8,walk"))
    assert (dataset.videos.path.tolist(), workdir.rows(dataset.boxes)) == ([f"hall{suffix}"], WALKER)


def test_pixels_or_percent(workdir):
    workdir.video(size=(320, 240), frames=2)
    with pytest.raises(UserError, match="--units"):
        workdir.reads("ava", workdir.file("a.csv", "hall,0,10,20,30,80,walk"))


@pytest.mark.slow
def test_the_advice_leads_to_the_right_dataset(workdir, table):
    source = workdir.file("a.csv", "hall,10,.4,.05,.45,.9,walk,0\nhall,10,.8,.4,.15,.5,walk,0")
    assert "--columns" in workdir.refuses("ava", source, "--drop-bad-boxes")
    options = "--columns", "video,frame,x,y,w,h,action,person", "--first-frame", 0, "--drop-person-ids"
    assert [row[:3] for row in workdir.rows(workdir.imports("ava", source, *options).boxes)] == [
        (1, [0.4, 0.05, 0.85, 0.95], None),
        (1, [0.8, 0.4, 0.95, 0.9], None),
    ]


@pytest.mark.parametrize(
    "text",
    [
        "frame,id,bb_left,bb_top,bb_width,bb_height,conf,x,y,z\n11,3,20,20,40,60,1,-1,-1,-1",
        "frame,track_id,class,x1,y1,x2,y2\n11,3,person,20,20,60,80\n11,4,car,20,20,60,80",
        "11,3,60,80,-40,-60",
    ],
)
def test_mot_columns(workdir, table, text):
    assert workdir.rows(table(text, "mot").boxes) == [(1, [0.1, 0.2, 0.3, 0.8], 3, None)]


def test_a_zip_of_tables_with_their_label_map(workdir, table):
    workdir.video("yard.mp4")
    files = {"a.csv": "hall,1,.1,.2,.3,.8,1", "b.csv": "yard,2,.1,.2,.3,.8,2", "excluded.csv": "hall,2"}
    source = workdir.zip("a.zip", files | {"map.pbtxt": 'item { name: "walk" id: 1 } item { name: "run" id: 2 }'})
    dataset = workdir.reads("ava", source)
    assert (dataset.keyframes.to_numpy().tolist(), dataset.class_counts()) == (
        [["hall", 1], ["yard", 2]],
        {"walk": 1, "run": 1},
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("map", '{\n\t"walk": 1,\n\t"run": 2\n}'),
        ("map.json", '{"2": "run", "1": "walk"}'),
        ("map.json", '// the classes\n["walk", "run"]'),
        ("map.json", '{"categories": [{"id": 1, "name": "walk"}, {"id": 2, "name": "run"}]}'),
        ("map.json", '{"model_type": "x", "id2label": {"1": "walk", "2": "run"}}'),
        ("data.yaml", "path: .\nnames:\n  1: walk\n  2: run"),
    ],
)
def test_label_maps_in_json_and_yaml(workdir, name, text):
    assert read_label_map(workdir.file(name, text)).names == {1: "walk", 2: "run"}


def test_ids_that_fit_a_map_from_0_either_way(workdir):
    label_map = read_label_map(workdir.file("map", "0: walk\n1: run\n2: sit"))
    with pytest.raises(UserError, match="--first-id 0 or --first-id 1"):
        label_map.resolve_ids({1, 2}, None)
    assert (label_map.resolve_ids({0, 1}, None)[1], label_map.resolve_ids({1, 2}, 1)[1]) == ("run", "walk")
    assert read_label_map(workdir.file("map", "0: background\n1: run\n2: sit")).resolve_ids({1, 2}, None)[1] == "run"
