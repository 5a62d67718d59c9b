"""Labels that fall where their video has no usable frames."""

import json

import pytest
from painted import damage, write_video

from actorlab.data.dataset import Dataset

SHORT_GOP = {"g": "10", "bf": "0"}
DAMAGE = "from 2 to 3 s"


def labels_at(*seconds):
    return "".join(f"hall,{one},0.1,0.1,0.5,0.9,jump\n" for one in seconds)


def test_check_preview_and_export_use_no_damaged_picture(workdir, command, tmp_path):
    write_video(workdir.videos / "hall.mp4", 40, rate=10, options=SHORT_GOP)
    workdir.imports("ava", workdir.file("labels.csv", labels_at(1, 2.5, 3)))
    damage(workdir.out / "videos/hall.mp4", 20)
    (error,) = json.loads(command("check", workdir.out, "--decode", "--json").out)["errors"]
    assert error["found"] == f"{DAMAGE}, the picture is damaged (1 labelled keyframe)"
    assert DAMAGE in command("preview", workdir.out, "hall", 2.5, "--out", tmp_path / "preview.png").err
    assert DAMAGE in command("export-labels", "coco", workdir.out, "--out", tmp_path / "coco").err
    exported = json.loads((tmp_path / "coco/labels.json").read_text())
    assert ([image["seconds"] for image in exported["images"]], len(exported["annotations"])) == ([1, 3], 2)


def test_an_import_keeps_the_labels_of_the_undamaged_part_of_a_cut_file(workdir, command):
    video = write_video(workdir.videos / "hall.mkv", 100, rate=10, options=SHORT_GOP)
    video.write_bytes(video.read_bytes()[: video.stat().st_size // 2])
    assert "to 10 s, the file is cut short" in workdir.refuses("ava", workdir.file("late.csv", labels_at(8, 9)))
    result = command(
        "import", "ava", workdir.file("all.csv", labels_at(1, 8, 9)), "--videos", workdir.videos, "--out", workdir.out
    )
    assert "to 10 s: the file is cut short (2 labelled keyframes)." in result.out
    assert (Dataset.load(workdir.out).keyframes.seconds.tolist(), command("check", workdir.out).code) == ([1], 0)


def test_labels_by_frame_keep_their_pictures_after_damage(workdir):
    damage(write_video(workdir.videos / "hall.mp4", 40, rate=10, options=SHORT_GOP), 20)
    rows = "".join(f"{frame + 1},1,10,10,20,40,1,1,1\n" for frame in (5, 25, 35))
    assert workdir.imports("mot", workdir.file("hall.txt", rows), "--interval", 0).boxes.seconds.tolist() == [0.5, 3.5]


@pytest.mark.slow
def test_prepare_leaves_out_the_keyframes_in_gaps_and_names_them(new_workspace, tmp_path):
    shell, millis = new_workspace(), [100 * n + 60_000 * (n >= 40) for n in range(50)]
    damage(write_video(tmp_path / "hall.mkv", 50, rate=10, millis=millis, options=SHORT_GOP), 20)
    (tmp_path / "labels.csv").write_text(labels_at(1, 2.5, 3, 30, 31, 64.5))
    shell(
        "actorlab", "import", "ava", tmp_path / "labels.csv", "--videos", tmp_path, "--out", "data", "--split", "train"
    )
    printed = shell("dvc", "repro", "prepare")
    assert f"Left out hall {DAMAGE}: the picture is damaged (1 labelled keyframe)." in printed
    assert "Left out hall from 4 to 64 s: no frames were recorded (2 labelled keyframes)." in printed
    prepared = Dataset.load(shell.root / "prepared").of_videos(["hall"])
    assert prepared.keyframes.seconds.tolist() == prepared.boxes.seconds.tolist() == [1, 3, 64.5]
