"""Labels on pictures that may be frames: YOLO, UCF24, COCO and CVAT; and folders that hold every nth frame."""

import pytest
from painted import number_in
from test_import_tracks import cvat

from actorlab.core.errors import UserError
from actorlab.video.media import Media, UnreadableVideo

BOX = [0.1, 0.2, 0.3, 0.8]
YOLO = "0 0.2 0.5 0.2 0.6"
NAMES = "names:\n  0: walk\n  1: run\n"


def folder_of(workdir, files):
    for name, text in files.items():
        workdir.file(f"labels/{name}", text)
    return workdir.root / "labels"


def test_yolo_on_stills(workdir):
    for name in ("train/1", "train/2", "val/1", "val/3"):
        workdir.image(f"images/{name}.jpg")
    files = {"labels/train/1.txt": YOLO, "labels/train/2.txt": "", "labels/val/1.txt": "1 .1 .2 .3 .2 .2 .8\r\n"}
    dataset = workdir.reads("yolo", folder_of(workdir, files | {"data.yaml": NAMES, "val.txt": "images/val/3.jpg\n"}))
    assert workdir.rows(dataset.boxes) == [(0, BOX, None, ["walk"]), (0, BOX, None, ["run"])]
    assert dict(zip(dataset.videos.path, dataset.videos.split, strict=True)) == {
        f"images/{name}.jpg": name.partition("/")[0] for name in ("train/1", "train/2", "val/1", "val/3")
    }


def test_yolo_on_frames_of_a_video(workdir):
    workdir.video()
    source = folder_of(workdir, {"hall_11.txt": f"{YOLO} 7", "hall_21.txt": "", "classes.txt": "walk\nrun"})
    with pytest.raises(UserError, match=r"--first-frame.*--fps.*--stills"):
        workdir.reads("yolo", source)
    dataset = workdir.reads("yolo", source, first_frame=1)
    assert (workdir.rows(dataset.boxes), dataset.keyframes.seconds.tolist()) == ([(1, BOX, 7, ["walk"])], [1, 2])
    assert workdir.reads("yolo", source, fps=20).keyframes.seconds.tolist() == [0.5, 1]


def test_frames_between_single_drawn_ones_are_not_labelled(workdir):
    workdir.video()
    files = {f"obj_train_data/frame_{n:06}.txt": YOLO * (n % 10 == 5) for n in range(30)}
    dataset = workdir.reads("yolo", workdir.zip("hall.zip", files | {"obj.names": "walk"}))
    assert (dataset.keyframes.seconds.tolist(), dataset.videos.split.isna().all()) == ([0.5, 1.5, 2.5], True)


@pytest.mark.parametrize(
    ("label_format", "files", "message"),
    [
        ("yolo", {"a.txt": YOLO}, "--labels.*--people 0"),
        ("yolo", {"a.txt": f"\n{YOLO} 0.93", "data.yaml": NAMES}, "(?s)a.txt, row 2.*confidence"),
        ("yolo", {"a.txt": "0 20 20 60 80", "data.yaml": NAMES}, "ucf24"),
        ("yolo", {"a.txt": "2 .5 .5 .1 .1", "data.yaml": NAMES}, "Unknown class"),
        ("ucf24", {"hall/00001.txt": YOLO}, "yolo"),
        ("ucf24", {"hall/00001.txt": "1 120 20 40 60"}, "width and a height"),
    ],
)
def test_text_files_that_are_something_else(workdir, label_format, files, message):
    workdir.image("a.jpg")
    workdir.video(frames=2)
    with pytest.raises(UserError, match=message):
        workdir.reads(label_format, folder_of(workdir, files))


@pytest.mark.parametrize("pattern", ["labels/{0}/v_{0}_g01/{1:05}.txt", "{0}_v_{0}_g01_{1:05}.txt"])
def test_ucf24(workdir, pattern):
    workdir.video("v_Diving_g01.avi", frames=3)
    for number in (1, 2, 3):
        workdir.image(f"rgb-images/Fencing/v_Fencing_g01/{number:05}.jpg")
    files = {pattern.format("Diving", 2): "5 20 20 60 80\n", pattern.format("Fencing", 3): "6 20.0 20 60 80"}
    files["testlist.txt"] = "labels/Fencing/v_Fencing_g01/00003.txt"
    dataset = workdir.reads("ucf24", folder_of(workdir, files), fps=25)
    assert workdir.rows(dataset.boxes) == [(0.1, BOX, None, ["Diving"]), (0.08, BOX, None, ["Fencing"])]
    assert (dataset.manifest.classes, dataset.videos.split.iloc[1]) == ({"Diving": 5, "Fencing": 6}, "test")


def coco_video(frame_ids, numbers, **video):
    images = [
        {"id": n, "video_id": 0, "frame_id": frame, "file_name": f"hall/img1/{number:06}.jpg"}
        for n, (frame, number) in enumerate(zip(frame_ids, numbers, strict=True))
    ]
    box = {"image_id": 1, "category_id": 1, "bbox": [60, 80, -40, -60], "instance_id": 4}
    return {
        "videos": [{"id": 0, "name": "hall", **video}],
        "images": images,
        "annotations": [box | {"attributes": {"action": "walk", "occluded": False}}],
        "categories": [{"id": 1, "name": "pedestrian"}],
    }


@pytest.mark.parametrize(
    ("frame_ids", "numbers", "seconds"),
    [((0, 1), (1, 2), [0, 0.1]), ((1, 2), (1, 2), [0, 0.1]), ((0, 1), (11, 21), [1, 2]), ((10, 20), (11, 21), [1, 2])],
)
def test_coco_with_video_ids(workdir, frame_ids, numbers, seconds):
    workdir.video()
    dataset = workdir.reads("coco", workdir.file("a.json", coco_video(frame_ids, numbers)))
    assert (dataset.keyframes.seconds.tolist(), workdir.rows(dataset.boxes)) == (
        seconds,
        [(seconds[1], BOX, 4, ["walk"])],
    )


def test_coco_gives_a_folder_of_frames_its_rate(workdir):
    for number in (1, 2):
        workdir.image(f"hall/img1/{number:06}.jpg")
    assert workdir.reads("coco", workdir.file("a.json", coco_video((0, 1), (1, 2), fps=4))).boxes.seconds.tolist() == [
        0.25
    ]
    assert len(workdir.reads("coco", workdir.file("a.json", coco_video((0, 1), (1, 2)))).videos) == 2


def test_cvat_for_images_as_stills_or_frames(workdir):
    drawn = '<box label="walk" xtl="40" ytl="40" xbr="120" ybr="160"/>'
    images = "".join(f'<image name="img_{n}.jpg" width="400" height="200">{drawn * (n == 10)}</image>' for n in (5, 10))
    for number in (0, 5, 10):
        workdir.image(f"dump/img_{number}.jpg")
    source = workdir.file("a.xml", cvat(images, {"walk": ""}, "<task><name>my task</name><size>2</size></task>"))
    assert workdir.reads("cvat", source).keyframes.to_numpy().tolist() == [["img_10", 0], ["img_5", 0]]
    dataset = workdir.reads("cvat", source, fps=10)
    assert dataset.keyframes.to_numpy().tolist() == [["dump", 0.5], ["dump", 1]]
    assert workdir.rows(dataset.boxes) == [(1, BOX, None, ["walk"])]


@pytest.mark.parametrize(
    ("numbers", "seconds"),
    [((0, 5, 10), [0, 0.5, 1]), ((1, 6, 11), [0, 0.5, 1]), ((30, 60, 89), [3, 6, 8.9]), ((7, 8, 9), [0, 0.1, 0.2])],
)
def test_every_nth_frame_keeps_its_time(workdir, store, numbers, seconds):
    for position, number in enumerate(numbers):
        workdir.image(f"hall/{number}.png", number=position)
    video = store(Media(workdir.videos / "hall", fps=10))
    assert [number_in(picture) for picture in video.rgb_frames(seconds)] == [0, 1, 2]
    assert [number_in(picture) for picture in video.rgb_frames([time - 0.05 for time in seconds[1:]])] == [0, 1]


def test_a_missing_frame_is_not_an_even_step(workdir, store):
    for number in (1, 2, 4):
        workdir.image(f"hall/{number}.png")
    with pytest.raises(UnreadableVideo, match=r"4\.png follows 2\.png"):
        store(Media(workdir.videos / "hall", fps=10))


@pytest.mark.parametrize(
    ("pictures", "frames", "kept"),
    [
        ((1, 6, 11), range(1, 13), [1, 6, 11]),
        ((0, 5, 10), range(1, 13), [1, 6, 11]),
        ((5, 10, 15), (5, 10, 15), [5, 10, 15]),
        ((0, 5, 10), (1, 2, 3), [1, 2, 3]),
    ],
)
def test_labels_by_frame_match_the_pictures_of_every_nth(workdir, pictures, frames, kept):
    for number in pictures:
        workdir.image(f"hall/{number}.png")
    source = workdir.file("hall.txt", "".join(f"{frame},1,{frame},20,40,60\n" for frame in frames))
    dataset = workdir.reads("mot", source, fps=10)
    assert (dataset.boxes.x1 * 200).round().tolist() == kept
    assert dataset.keyframes.seconds.diff().dropna().tolist() == [0.5, 0.5]
