"""The bank, the memory, and the windows that both read."""

import pickle

import numpy as np
import pandas as pd
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import action_task

from actorlab.models.action.batches import ActorIndex, ClipSample, KeyframeIndex, PixelReader
from actorlab.models.action.feature_bank import AsyncMemory, StoredFeatureBank, WindowIndex, select_bank_boxes
from actorlab.models.action.heads.context import BankSettings, FeatureBankOperator
from actorlab.models.action.heads.interaction import InteractionAggregation, InteractionSettings
from actorlab.models.action.model import ActionModel, ActionScorer
from actorlab.models.detection.sources import ground_truth_boxes
from actorlab.video.clips import ViewSpec


def people(*rows):
    return pd.DataFrame(rows, columns=["video", "seconds", "score"]).assign(x1=0.0, y1=0.0, x2=1.0, y2=1.0)


def actor_index(*counts):
    return ActorIndex.of([ClipSample(0, np.arange(count), None) for count in counts])


keyframes = st.lists(
    st.tuples(st.sampled_from("ab"), st.integers(0, 40).map(lambda tenths: tenths / 5)), min_size=1, max_size=25
)


@given(keyframes, keyframes, st.integers(1, 6))
def test_windows_with_plain_loops(stored, asked, seconds):
    table = people(*((*keyframe, 1) for keyframe in sorted(stored))).groupby(["video", "seconds"]).head(2).reset_index()
    queries = KeyframeIndex(people(*((*keyframe, 1) for keyframe in asked)))
    rows = WindowIndex(KeyframeIndex(table), 2).around(queries, range(len(queries.counts)), seconds)
    for window, (video, time) in zip(rows, sorted(set(asked)), strict=True):
        for slot, found in enumerate(window):
            gaps = (table.seconds[table.video == video] - (time + slot - seconds // 2)).abs().round(6)
            assert (found >= 0).any() == (gaps < 0.5).any()
            assert all(gaps[row] == gaps.min() for row in found[found >= 0])


def test_the_bank_is_one_shared_map_of_each_seconds_best(tmp_path):
    settings = BankSettings(block="attention", seconds=4, people=2, threshold=0.9)
    proposals = people(
        ("a", 1, 0.91), ("a", 1, 0.99), ("a", 1, 0.95), ("a", 1.5, 1), ("a", 2, 0.5), ("a", 3, 1), ("b", 2, 1)
    )
    kept = select_bank_boxes(proposals.assign(x1=proposals.score), settings)
    assert kept[["seconds", "x1"]].to_numpy().tolist() == [[1, 0.99], [1, 0.95], [3, 1], [2, 1]]
    StoredFeatureBank.write(tmp_path, kept, [np.array([[1.0], [2]]), np.array([[3.0], [4]])], 1)
    bank, asked = StoredFeatureBank(tmp_path, settings), KeyframeIndex(people(("a", 2, 1), ("c", 2, 1)))
    assert bank.read(asked, [0, 1])[..., 0].tolist() == [[0, 0, 1, 2, 0, 0, 3, 0], [0] * 8]
    copy = pickle.loads(pickle.dumps(bank))
    assert (copy.features.filename, copy.features.flags.owndata) == (tmp_path / "features.npy", False)


@pytest.mark.parametrize("block", ["average", "projected"])
def test_one_mean_vector_is_enough_for_the_simplified_block(block):
    operator = FeatureBankOperator(BankSettings(block=block, width=16), 8, 12).eval()
    for parameter in operator.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    actors, rows = torch.randn(3, 8), torch.randn(2, 300, 12)
    torch.testing.assert_close(
        *(operator(actors, bank, actor_index(1, 2)) for bank in (rows, rows.mean(1, keepdim=True)))
    )


def test_a_crowd_in_the_batch_changes_no_other_clip():
    chain = InteractionAggregation(InteractionSettings(blocks="PMPM", reach=1, width=16), 8).eval()
    for parameter in chain.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    actors, memory = torch.randn(42, 8), torch.randn(2, 3, 5, 8)
    torch.testing.assert_close(
        chain(actors, memory, actor_index(2, 40))[:2], chain(actors[:2], memory[:1], actor_index(2))
    )


@pytest.mark.usefixtures("process_group")
def test_the_memory_is_written_between_steps_and_weighed_by_the_loss():
    memory = AsyncMemory(
        KeyframeIndex(people(("a", 0, 1), ("a", 1, 1), ("a", 2, 1))), InteractionSettings(reach=1, people=1), 1
    )
    memory.record(0, torch.tensor([[8.0]]))
    assert not memory.read([1]).any()
    memory.end_step(0.8)
    memory.record(2, torch.tensor([[3.0]]))
    memory.end_step(0.2)
    assert memory.read([1]).flatten().tolist() == [2, 0, 3]
    memory.end_step(1.6)
    assert memory.read([1]).flatten().tolist() == [4, 0, 0.375]


def test_a_long_video_holds_no_file_open(prepared):
    task, _ = action_task(
        prepared, "action.interaction={blocks: M, reach: 1, width: 8}", "action.scene=none", "clip.frames=2"
    )
    crowd = people(*(("train-00", number // 8 / 10, 1) for number in range(400)))
    reader, open_files = PixelReader(KeyframeIndex(crowd), prepared.entries, task.card.input_spec), []
    scorer = ActionScorer(task.card, task.build_model().eval(), task.card.hardware(loaders=1), reader)
    scorer.probabilities(
        np.ones((400, 7), bool), [ViewSpec(16)], lambda _: open_files.append(psutil.Process().num_fds())
    )
    assert max(open_files) < psutil.Process().num_fds() + 40


def test_two_passes_keep_videos_apart_and_take_people_in_any_order(prepared):
    task, _ = action_task(prepared, "action.interaction={blocks: PM, reach: 2, width: 16}")
    network = task.build_model().eval()
    for parameter in network.interaction.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model, everyone = ActionModel(task.card, network, task.card.hardware()), ground_truth_boxes(prepared.dataset)
    everyone = everyone.assign(score=np.linspace(1, 0.5, len(everyone)))
    together, one = model.probabilities(everyone, prepared.entries), everyone[everyone.video == "train-02"][::-1]
    assert model.probabilities(one, prepared.entries) == pytest.approx(together[one.index], abs=1e-5)
    last = one[one.seconds == 5.5]
    assert np.abs(model.probabilities(last, prepared.entries) - together[last.index]).max() > 1e-3
