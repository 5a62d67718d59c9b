"""One seed of `make bench NAME=overlap`, with a shorter training."""

import pytest
from tiny import Recorder, detector_task

from actorlab.data.dataset import Dataset, PreparedDataset
from actorlab.evaluation.detections import DetectionMatches
from actorlab.models.detection.sources import ModelSource
from actorlab.training.loop import train
from actorlab.video.store import StoreSettings, ingest
from benchmarks.crowds import generate_crowds
from benchmarks.overlap import overlapped_recall


@pytest.mark.slow
@pytest.mark.usefixtures("process_group")
def test_sets_find_the_people_whom_plain_nms_suppresses(tmp_path):
    generate_crowds(tmp_path, {"train": 8, "val": 1, "test": 1})
    dataset = Dataset.load(tmp_path)
    for video, media in dataset.media(tmp_path).items():
        ingest(media, tmp_path / "store" / video, StoreSettings())
    prepared = PreparedDataset(dataset, {video: tmp_path / "store" / video for video in dataset.videos.video})
    test, recalls = dataset.of_split("test"), {}
    for instances in (1, 2):
        task, settings = detector_task(prepared, f"detector.network.instances={instances}", "detector.train.steps=400")
        best = train(task, settings, 0, tmp_path / str(instances), Recorder())
        found = ModelSource("member", best, None, tmp_path).boxes(test, 1, prepared.entries)
        recalls[instances] = overlapped_recall(DetectionMatches.of(test, found))
    assert recalls[1] + 0.2 < recalls[2]
    assert recalls[1] > 0.4
