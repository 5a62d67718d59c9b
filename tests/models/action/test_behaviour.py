"""Each part lets the model learn something that it cannot learn with that part switched off."""

import numpy as np
import pandas as pd
import pytest
from tiny import action_task, fit, with_bank

from actorlab.data.dataset import Dataset, Manifest, PreparedDataset
from actorlab.data.sample import HEIGHT, WIDTH, write_lossless_video
from actorlab.data.tables import BOX, KEYFRAME
from actorlab.models.action.evaluator import ActionEvaluator
from actorlab.models.detection.sources import ground_truth_boxes
from actorlab.video.store import StoreSettings, ingest

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("process_group")]

CLASSES = ("at night", "together", "was red", "rare", "there")
SECONDS = 4
BASE = (
    *("clip={frames: 2, stride: 1, fps: 10, size: 16, expand: 1, scene_zoom: 1}", "action.scene=none"),
    *("train.steps=250", "train.warmup_steps=10", "train.batch=8", "train.micro_batch=8", "train.lr=0.003"),
)


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    """Grey squares, far apart. No crop shows the sky, a neighbour, or whether a square was red in the first second."""
    folder, rng = tmp_path_factory.mktemp("squares"), np.random.default_rng(0)
    videos, boxes = [], []
    for number in range(80):
        name, was_red, frames = f"v{number:02}", number % 2, []
        for second in range(SECONDS):
            night, together = rng.random(2) < 0.5
            picture = np.full((HEIGHT, WIDTH, 3), 60, np.uint8)
            picture[:32] = 10 if night else 220
            for left in rng.permutation([32, 96])[: 1 + together]:
                rare = rng.random() < (0.02 if number < 56 else 0.2)
                picture[64:96, left : left + 32] = (230, 40, 40) if was_red and second == 0 else rng.integers(130, 200)
                picture[72:88, left + 8 : left + 24] += 40 * np.uint8(rare) * np.array([0, 1, 0], np.uint8)
                actions = np.compress([night, together, was_red, rare, True], CLASSES).tolist()
                boxes.append((name, second + 0.5, left / WIDTH, 64 / HEIGHT, (left + 32) / WIDTH, 96 / HEIGHT, actions))
            frames += [picture] * 10
        write_lossless_video(frames, folder / f"videos/{name}.mkv")
        videos.append((name, f"videos/{name}.mkv", WIDTH, HEIGHT, "train" if number < 56 else "val", CLASSES))
    people = pd.DataFrame(boxes, columns=[*KEYFRAME, *BOX, "actions"])
    table = pd.DataFrame(videos, columns=["video", "path", "width", "height", "split", "labelled"])
    manifest = Manifest(sources=("squares",), classes=dict.fromkeys(CLASSES), multi_label=True)
    Dataset(manifest, table, people[KEYFRAME].drop_duplicates(), people).save(folder)
    dataset = Dataset.load(folder)
    for video, media in dataset.media(folder).items():
        ingest(media, folder / "store" / video, StoreSettings())
    return PreparedDataset(dataset, {video: folder / "store" / video for video in dataset.videos.video})


def per_class(squares, model):
    truth = squares.dataset.of_split("val")
    evaluator = ActionEvaluator(
        truth, list(CLASSES), "ava-uncapped", model.card.classes, ground_truth_boxes(truth), squares.entries
    )
    return evaluator.predictions(evaluator.probabilities(model))[0].metrics.per_class


@pytest.fixture(scope="module")
def actor_only(squares, tmp_path_factory):
    folder = tmp_path_factory.mktemp("actor-only")
    model = fit(*action_task(squares, *BASE), folder)
    return folder / "model", model, per_class(squares, model)


@pytest.mark.parametrize(
    ("part", "action"),
    [
        (["action.scene=concat"], "at night"),
        (["action.scene=transformer"], "at night"),
        (["action.scene=concat", "action.actor=roi", "clip.size=[24, 32]", "clip.test_flip=true"], "at night"),
        (["action.interaction={blocks: PP, width: 32}"], "together"),
        (["action.interaction={blocks: PMPM, width: 32, reach: 3}"], "was red"),
    ],
)
def test_context_within_and_around_the_clip(squares, actor_only, tmp_path, part, action):
    with_part = per_class(squares, fit(*action_task(squares, *BASE, *part), tmp_path))
    assert actor_only[2][action] < 0.85 < 0.97 < with_part[action]


@pytest.mark.parametrize("block", ["average", "projected", "attention"])
def test_the_bank_recovers_a_cue_outside_the_clip(squares, actor_only, tmp_path, block):
    model = with_bank(squares, actor_only[0], tmp_path, *BASE, f"action.bank={{block: {block}, seconds: 7, width: 32}}")
    assert actor_only[2]["was red"] < 0.85 < 0.97 < per_class(squares, model)["was red"]


def test_weighted_sampling_lifts_the_rare_class(squares, tmp_path):
    def rare(balance, seed):
        task = action_task(squares, *BASE, "train.steps=150", f"train.balance={balance}", f"seed={seed}")
        return per_class(squares, fit(*task, tmp_path / f"{balance}-{seed}"))["rare"]

    plain, balanced = (np.mean([rare(balance, seed) for seed in range(3)]) for balance in ("null", 3))
    assert plain + 0.1 < balanced
