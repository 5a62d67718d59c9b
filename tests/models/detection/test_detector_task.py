from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from tiny import Recorder, detector_task, distance

from actorlab.config.settings import RECIPES, load_settings
from actorlab.core.errors import UserError
from actorlab.data.dataset import Dataset, Manifest, PreparedDataset
from actorlab.data.tables import BOX, KEYFRAME
from actorlab.models.detection.ensemble import Ensemble
from actorlab.models.detection.pictures import PictureSettings
from actorlab.models.detection.task import DetectorTask
from actorlab.training.loop import train
from actorlab.training.sampling import Sampler
from actorlab.video.clips import crop_clip_into
from actorlab.video.media import Media
from actorlab.video.store import StoreSettings, ingest, open_stored

WHITE_BOX = np.array([[0.2, 0.5, 0.4, 0.8]])
MIXED = "detector.extra_data={stills: 3}"


@pytest.fixture(scope="module")
def stills(tmp_path_factory):
    """Six tall pictures with a white box on each. The last is for validation."""
    folder, names = tmp_path_factory.mktemp("stills"), list("abcdef")
    picture = np.zeros((200, 100, 3), np.uint8)
    picture[100:160, 20:40] = 255
    Image.fromarray(picture).save(folder / "still.png")
    ingest(Media(folder / "still.png"), folder / "entry", StoreSettings())
    videos = pd.DataFrame({"video": names, "width": 100, "height": 200, "split": ["train"] * 5 + ["val"]})
    boxes = pd.DataFrame([(name, 0.0, *WHITE_BOX[0]) for name in names], columns=[*KEYFRAME, *BOX])
    dataset = Dataset(Manifest(sources=("coco",), classes={}, multi_label=True), videos, boxes[KEYFRAME], boxes)
    return PreparedDataset(dataset, dict.fromkeys(names, folder / "entry"))


@pytest.mark.parametrize("window", [None, 96])
def test_boxes_follow_the_pixels(stills, window):
    settings, lefts = PictureSettings(window=window), set()
    for seed in range(30):
        rng = np.random.default_rng(seed)
        cut, people, ignored = settings.augment(open_stored(stills.entries["a"]), 0, WHITE_BOX, WHITE_BOX[:0], 150, rng)
        crop_clip_into(*cut)
        picture = cut.crops[0][0]
        assert picture.shape == ((96, 96, 3) if window else (300, 150, 3))
        (box,) = np.vstack([people, ignored]).clip(0, np.tile(picture.shape[1::-1], 2))
        rows, columns = np.nonzero(picture[..., 0] > 128)
        if len(rows):
            assert box == pytest.approx([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1)
        assert len(people) or len(rows) < 0.55 * 30 * 90
        lefts.add(box[0].round())
    assert len(lefts) > 10 if window else lefts == {30, 90}


@pytest.mark.usefixtures("process_group")
def test_the_micro_batch_changes_nothing_among_pictures_of_several_shapes(prepared, stills, tmp_path):
    def trained(micro_batch):
        own = "steps=1", "warmup_steps=0", "optimizer=sgd", "lr=0.01", "batch=12", f"micro_batch={micro_batch}"
        task, settings = detector_task(
            prepared, MIXED, *(f"detector.train.{one}" for one in own), extras={"stills": stills}
        )
        best = train(task, settings, 0, tmp_path / str(micro_batch), Recorder())
        return load_file(best / "model.safetensors"), task.build_model().state_dict()

    (together, start), (apart, _) = trained(12), trained(1)
    assert distance(together, apart) < 1e-5 < 1e-3 < distance(together, start)


def test_datasets_are_drawn_by_weight_and_batched_by_shape(prepared, stills):
    task, _ = detector_task(prepared, MIXED, extras={"stills": stills})
    assert len(task.pool.loss_terms) == 24 + 5  # the training keyframes alone
    batches = np.array([Sampler(task.pool, 4, 4, 1, seed=0).global_batch(step) for step in range(80)])
    assert (batches >= 24).mean() == pytest.approx(0.75, abs=0.02)
    assert np.isin((batches >= 24).sum(axis=1), [0, 4]).mean() >= 7 / 8
    batch = task.load(np.array([0, 24]), [0, 0])
    side = batch.pictures.shape[2] * 3 // 4
    assert batch.pictures.shape == (2, 2 * side, side * 4 // 3, 3)
    assert [len(truth.people) for truth in batch.truths] == [
        len(prepared.dataset.at_keyframes(prepared.dataset.keyframes[:1]).boxes),
        1,
    ]
    assert {len(task.load(np.array([0]), [0, step]).pictures[0]) for step in range(12)} == {120, 144}


def test_an_extra_dataset_cannot_bring_a_held_out_video_back(prepared, stills):
    leaky = replace(stills, entries=stills.entries | {"b": prepared.entries["test-01"]})
    with pytest.raises(UserError, match="stills would train on b"):
        detector_task(prepared, MIXED, extras={"stills": leaky})


@pytest.mark.usefixtures("process_group")
@pytest.mark.slow
def test_it_learns_and_another_member_can_start_from_it(prepared, tmp_path):
    task, settings = detector_task(prepared, "detector.train.steps=120")
    best = train(task, settings, 0, tmp_path, reports := Recorder())
    assert reports[120]["train/val_ap"] > 0.7
    found = Ensemble.from_member(best).detect(open_stored(prepared.entries["train-04"]), np.array([0.5]))
    assert abs(len(found) - len(prepared.dataset.boxes.query("video == 'train-04' and seconds == 0.5"))) <= 1

    longer = detector_task(prepared, "detector.network.stages=3", start=best)[0].build_model().state_dict()
    assert all(longer[name].equal(tensor) for name, tensor in load_file(best / "model.safetensors").items())


@pytest.mark.slow
@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize(("recipe", "member"), [("hie", "resnet152"), ("hie", "resnext101"), ("crowddet", "resnet50")])
def test_the_papers_recipes_take_real_steps(prepared, tmp_path, recipe, member):
    """From random weights, on small pictures."""
    smaller = [
        "detector.network.pretrained=false",
        "detector.network.proposals=50",
        "detector.pictures={short_sides: [96], test_short_side: 96}",
        *(f"detector.train.{one}" for one in ("steps=2", "batch=2", "validation_keyframes=2", "warmup_steps=0")),
    ]
    settings = load_settings(RECIPES / f"{recipe}.yaml", smaller).detector.members[member]
    task = DetectorTask(settings, prepared, StoreSettings())
    torch.manual_seed(0)
    before = task.build_model().state_dict()
    after = load_file(train(task, settings.train, 0, tmp_path, Recorder()) / "model.safetensors")
    for name in ("backbone.body.layer4.0.downsample.0.weight", f"heads.{settings.network.stages - 1}.refined.1.weight"):
        assert 0 < (after[name] - before[name]).abs().max() < 1
