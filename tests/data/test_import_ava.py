import csv
import io
import pickle
import shutil
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actorlab.data.importers.ava import TRACK, read_ava_rows
from actorlab.data.reading.label_maps import read_label_map
from actorlab.data.tables import BOX

CLEAN = "-café,1,0.1,0.2,0.5,0.9,1,0\n-café,1,0.1,0.2,0.5,0.9,3,0\n-café,1,0.6,0.1,1.05,0.8,2,4\n-café,2\n"
MAP = "1: sit\n2: stand\n3: talk\n"
PEOPLE = [(1, [0.1, 0.2, 0.5, 0.9], 0, ["sit", "talk"]), (1, [0.6, 0.1, 1.05, 0.8], 4, ["stand"])]
HEADER = "video_id,timestamp,x1,y1,x2,y2,action_id,person_id\n"


@pytest.fixture
def ava(workdir):
    workdir.video("2024/-café.MKV")
    return lambda text, labels=MAP: (
        "ava",
        workdir.file("labels.csv", text),
        "--labels",
        workdir.file("map.txt", labels),
    )


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        HEADER + CLEAN,
        "Labels of the hall, second pass\n\n" + CLEAN,
        "Export,2024,,\n" + HEADER.upper() + CLEAN + HEADER.upper(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ","),
        "\n" + CLEAN.replace("\n", "\n\n") + ",,,,,,,\n  \n",
        "# made by a script\n" + CLEAN + "# the end\n",
        CLEAN.replace("é,1,", "é,0001,").replace("é,2", "é,2.000").replace(",3,0", ",3.0,0.0"),
        CLEAN.replace("0.1,0.2,0.5,0.9,3", "0.10,.2,5e-1,0.900,3"),
        CLEAN.replace("é,2", "é,2,,,,,,"),
        CLEAN.replace("\n", ",\n"),
        CLEAN.replace(",1,0\n", ",0,0\n").replace(",2,4", ",1,4").replace(",3,0", ",2,0"),
        CLEAN.replace(",1,0\n", ",sit,0\n").replace(",2,4", ",stand,4").replace(",3,0", ",talk,0"),
        CLEAN + CLEAN,
        CLEAN + "# -café,0,0.1,0.2,0.5,0.9,1,0\n# checked, twice\n",
        CLEAN.replace("é,", "e\u0301.mkv,"),
        " " + CLEAN.replace(",", "   ").replace("\n", " \n"),
        "".join(",".join(f'"{cell}"' for cell in line.split(",")) + "\n" for line in CLEAN.splitlines()),
        "label,xmin,xmax,ymin,ymax,note,track_id,Time,Video\n1,.1,.5,.2,.9,x,0,1,-café\n"
        "3,.1,.5,.2,.9,,0,1,-café\n2,.6,1.05,.1,.8,,4,1,-café\n,,,,,,,2,-café\n",
    ],
)
@pytest.mark.slow
def test_files_as_people_save_them(workdir, ava, text):
    dataset = workdir.imports(*ava(text))
    assert workdir.rows(dataset.boxes) == PEOPLE
    assert dataset.keyframes.to_numpy().tolist() == [["-café", 1], ["-café", 2]]
    assert (dataset.manifest.classes, dataset.manifest.multi_label) == ({"sit": 1, "stand": 2, "talk": 3}, True)


numbers = st.floats(-1, 2).map(lambda value: round(value, 4))


@given(
    st.lists(st.tuples(st.text('aé ",;#', min_size=1), *[numbers] * 5), min_size=1),
    st.sampled_from(",;\t"),
    st.booleans(),
)
def test_what_a_spreadsheet_writes_is_read_back(tmp_path_factory, rows, separator, decimal_comma):
    rows, text = [(f"v{video}v", *rest) for video, *rest in rows], io.StringIO()
    spelled = [[video, *(str(n).replace(".", ",."[not decimal_comma]) for n in rest), 1] for video, *rest in rows]
    csv.writer(text, delimiter=separator).writerows(spelled)
    path = tmp_path_factory.getbasetemp() / "rows.csv"
    path.write_bytes(text.getvalue().encode())
    table, problems = read_ava_rows(path, TRACK)
    assert (list(table[["video", "seconds", *BOX]].itertuples(index=False, name=None)), problems) == (rows, [])


@pytest.mark.parametrize(
    "text",
    [
        'item {\n  name: "sit (e.g., #1)"\n  id: 1\n}\nitem {\n  name: "café"\n  id: 3\n}\n',
        "# AVA's list\r\nlabel { label_id: 3 name: 'caf\\303\\251' label_type: PERSON }\r\n"
        'label{name:"sit (e.g., #1)" # sitting\r\n label_id:1}\r\n# item { name: "old" id: 2 }',
        "\ufeff# actions\n1: sit (e.g., #1)\n\n3:café  # a drink\n",
        'id;name\n1;"sit (e.g., #1)"\n3;café;POSE\n',
        "1 sit (e.g., #1)\n3 café\n",
        "name,id\ncafé,3\nsit (e.g., #1),1\n",
    ],
)
def test_label_maps(workdir, text):
    assert read_label_map(workdir.file("map", text)).names == {1: "sit (e.g., #1)", 3: "café"}


def test_every_fault_is_named_with_its_line(workdir, ava):
    lines = [
        "-café,1,0.5,0.2,0.1,0.9,1,0",
        "-café,1,nan,0.2,0.5,0.9,1,0",
        "-café,1,64,20,128,90,1,0",
        "-café,1,0.1,0.2,0.5,0.9,9,0",
        "-café,7,0.1,0.2,0.5,0.9,1,0",
        "-café,1,0.1,0.2",
        "ghost,1,0.1,0.2,0.5,0.9,1,0",
    ]
    message = workdir.refuses(*ava(HEADER + CLEAN + "\n" + "\n".join(lines)))
    for row, cause in [
        (7, "inverted"),
        (8, "NaN"),
        (9, "fractions"),
        (10, "Unknown class"),
        (11, "end"),
        (12, "missing"),
    ]:
        assert any(
            cause in part and f"labels.csv, row {row}:" in part and "Fix" in part for part in message.split("\n\n")
        )
    assert "ghost" in message


@pytest.mark.parametrize(
    ("text", "labels", "message"),
    [
        ("", MAP, "is empty"),
        (HEADER, MAP, "has no rows"),
        (CLEAN.encode("utf-16"), MAP, "not UTF-8"),
        (CLEAN.encode("latin-1"), MAP, "not UTF-8"),
        (CLEAN + "-café,soon,0.1,0.2,0.5,0.9,1,0", MAP, "row 5: seconds=soon"),
        (CLEAN + '# see,"this\n' + CLEAN, MAP, "quote that is not closed"),
        ("video,when,x1,y1,x2,y2,action,person\n" + CLEAN, MAP, "no seconds column"),
        ("film,seconds,y1,x1,y2,x2,action,person\n" + CLEAN, MAP, "no video column"),
        (CLEAN + "-café,2,nan,nan,nan,nan,,0", MAP, "NaN"),
        (CLEAN + "-café,2,0.1,0.1,0.5,0.5,0.95", MAP, "neither an id nor a name"),
        (CLEAN, 'item { name: "a\\xyz" id: 1 }', "bad backslash"),
        (CLEAN.replace(".", ","), MAP, "use semicolons"),
        (CLEAN.replace(",4\n", ",0.97\n"), MAP, "--proposals"),
        (CLEAN.replace("é,1,", "é,901,").replace("é,2", "é,902"), MAP, "--time-offset 900"),
        (CLEAN, "sit\nstand\ntalk\nwalk\n", "--first-id 0 or --first-id 1"),
        (CLEAN.replace(",3,0", ",0,0"), "1: a\n2: b", "Unknown class"),
        ("-café,1,.1,.2,.5,.9,0\n-café,1,.1,.2,.5,.9,2", "1: a\n3: c\n4: d", "shifted by one, or positions"),
        (CLEAN, "1: sit\n1: stand", "two classes the id 1"),
        (CLEAN, 'item { name: "sit" id: 1 }\nitem { name: "sta', "not closed"),
    ],
)
def test_ambiguous_and_bad_files(workdir, ava, text, labels, message):
    assert message in workdir.refuses(*ava(text, labels))


def test_a_file_past_the_limit_is_refused_unread(workdir, ava, command):
    _, path, *_ = ava("")
    with path.open("wb") as file:
        file.truncate(9 * 2**30)
    assert "past the limit" in command("import", "ava", path, "--videos", workdir.videos, "--out", workdir.out).err
    path.unlink()


def test_options(workdir, ava):
    late = (
        CLEAN.replace("é,1,", "é,901,").replace("é,2", "é,902") + "-café,900,.5,.5,.1,.1,1\n-café,900,.1,.1,.5,.5,7\n"
    )
    proposals = workdir.file(
        "boxes.csv", "-café,0901,.1,.2,.5,.9,,0.95\n-café,0901,.1,.2,.5,.9,3,0.95\n-café,902,0,0,1,1,,1"
    )
    options = ["--time-offset", 900, "--exclude", workdir.file("no.csv", "-café,0902"), "--proposals", proposals]
    options += ["--first-id", 1, "--drop-unlisted", "--drop-bad-boxes", "--split", "val"]
    dataset = workdir.imports(*ava(late, "sit\nstand\ntalk\nwalk"), *options)
    assert workdir.rows(dataset.boxes) == [(0, [0.1, 0.1, 0.5, 0.5], None, []), *PEOPLE]
    assert dataset.proposals.to_numpy().tolist() == [["-café", 1, 0.1, 0.2, 0.5, 0.9, 0.95]]
    assert (dataset.keyframes.seconds.tolist(), dataset.videos.split.tolist()) == ([0, 1], ["val"])
    assert "does not take --stills" in workdir.refuses(*ava(CLEAN), "--stills")


def test_a_time_range(workdir, ava):
    dataset = workdir.imports(*ava(CLEAN), "--start", 0.5, "--end", 1.5)
    assert (dataset.keyframes.seconds.tolist(), dataset.videos[["start", "end"]].to_numpy().tolist()) == (
        [1],
        [[0.5, 1.5]],
    )


def test_folders_of_frames(workdir):
    for number in range(12):
        workdir.image(f"rawframes/-café/img_{number + 1:05}.jpg")
    arguments = "ava", workdir.file("labels.csv", CLEAN)
    assert "--fps" in workdir.refuses(*arguments)
    assert workdir.imports(*arguments, "--fps", 5).videos[["path", "fps"]].to_numpy().tolist() == [
        ["videos/rawframes/-café", 5]
    ]


def test_bad_videos_stop_an_import_or_are_named(workdir, ava, command):
    cut = workdir.video("cut.mp4")
    cut.write_bytes(cut.read_bytes()[:-900])
    arguments = ava(CLEAN + "cut,1\nghost,1\n")
    message = workdir.refuses(*arguments)
    assert all(word in message for word in ("cut.mp4", "ghost", "--skip-bad-videos"))
    dataset = workdir.imports(*arguments, "--skip-bad-videos")
    assert (dataset.videos.video.tolist(), set(dataset.manifest.left_out)) == (["-café"], {"cut", "ghost"})
    assert "Left out ghost: no file was found." in command("check", workdir.out).out


def placeholder_videos(workdir, names):
    first = workdir.video("stand-in.mp4", frames=182, rate=Fraction(1, 10), size=(32, 32))
    for name in names:
        shutil.copy(first, workdir.videos / f"{name}.mp4")


@pytest.mark.parametrize(("label_map", "classes"), [("v2.2", 80), ("v2.2_for_activitynet_2019", 60)])
def test_avas_own_files(workdir, shared, label_map, classes):
    folder = shared / "data/ava"
    rows = [line.split("\t") for line in (folder / "ava_test_v1.0.csv").read_text().splitlines()]
    placeholder_videos(workdir, {row[0] for row in rows})
    options = ["--labels", folder / f"ava_action_list_{label_map}.pbtxt", *["--drop-unlisted"] * (classes == 60)]
    options += ["--exclude", folder / "ava_val_excluded_timestamps_v2.2.csv"]
    dataset = workdir.imports("ava", folder / "ava_test_v1.0.csv", *options)
    assert (len(dataset.videos), len(dataset.keyframes), len(dataset.boxes)) == (38, 10140, 18824)
    labels = {(row[0], *map(float, row[1:7])) for row in rows}
    counts = {name: sum(label[6] == number for label in labels) for name, number in dataset.manifest.classes.items()}
    assert (dataset.class_counts(), len(counts)) == (counts, classes)


def test_mmaction2s_files(workdir, shared):
    folder = shared / "data/mmaction2"
    placeholder_videos(workdir, ["0f39OWEqJ24", "_-Z6wFjXtGQ"])
    arguments = ["ava", folder / "ava_sample.csv", "--labels", folder / "action_list.txt", "--drop-unlisted"]
    dataset = workdir.imports(*arguments, "--proposals", folder / "ava_proposals_sample.pkl")
    assert (len(dataset.keyframes), len(dataset.boxes), len(dataset.proposals)) == (3, 3, 5)
    assert dataset.class_counts() == {"action1": 3, "action2": 2, "action3 (79)": 1, "action3 (80)": 1}
    shutil.rmtree(workdir.out)
    excluded = workdir.imports(*arguments, "--exclude", folder / "ava_excluded_timestamps_sample.csv")
    assert excluded.keyframes.to_numpy().tolist() == [["0f39OWEqJ24", 902]]


def test_proposals_without_scores(workdir, ava):
    proposals = workdir.file(
        "boxes.pkl", pickle.dumps({"-café,0001": np.array([[0, 0, 0.5, 1]]), "-café,2": np.empty((0, 5))})
    )
    assert workdir.imports(*ava(CLEAN), "--proposals", proposals).proposals.score.tolist() == [1]
    assert "should be `video,seconds`" in workdir.refuses(
        *ava(CLEAN), "--proposals", workdir.file("b.pkl", pickle.dumps({"x": [1]}))
    )
