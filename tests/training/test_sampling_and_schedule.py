import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from actorlab.training.engine import learning_rate
from actorlab.training.sampling import SamplePool, Sampler
from actorlab.training.settings import TrainSettings

small = st.integers(1, 12)


@given(small, small, small, small, st.integers(0, 50))
def test_workers_share_out_exactly_the_global_batch(samples, batch, micro_batch, workers, step):
    sampler = Sampler(SamplePool(np.ones(samples)), batch, micro_batch, workers, seed=0)
    shares = [sampler.local_batch(step, rank, n) for rank in range(workers) for n in range(sampler.accumulation_steps)]
    assert max(map(len, shares)) <= micro_batch
    assert sorted(np.concatenate(shares)) == sorted(
        Sampler(SamplePool(np.ones(samples)), batch, 1, 1, seed=0).global_batch(step)
    )


def test_each_epoch_has_every_sample_in_a_new_order():
    epochs = np.concatenate(
        [Sampler(SamplePool(np.ones(10)), 4, 4, 1, seed=0).global_batch(step) for step in range(5)]
    ).reshape(2, 10)
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10))
    assert epochs[0].tolist() != epochs[1].tolist()


@given(st.lists(st.floats(0.01, 10), min_size=1, max_size=30), small, st.integers(0, 5))
def test_an_epoch_gives_each_sample_its_weight_to_within_one(weights, batch, seed):
    weights, groups = np.array(weights), np.arange(len(weights)) % 3
    sampler = Sampler(SamplePool(np.ones(len(weights)), weights, groups), batch, 1, 1, seed)
    batches = [sampler.global_batch(step) for step in range(-(-len(weights) // batch))]
    counts = np.bincount(np.concatenate(batches), minlength=len(weights))
    assert np.abs(counts - weights / weights.sum() * counts.sum()).max() < 1
    assert sum(len(set(groups[one])) > 1 for one in batches) <= 2


def test_schedules():
    stepped = TrainSettings(lr=0.04, schedule="steps", warmup_steps=4, warmup_from=0.25, drop_at=(100, 120))
    rates = [learning_rate(stepped, step) for step in (0, 3, 99, 100, 120)]
    assert rates == pytest.approx([0.0175, 0.04, 0.04, 0.004, 0.0004])
    cosine = TrainSettings(lr=1, steps=110, warmup_steps=10)
    assert [learning_rate(cosine, step) for step in (4, 10, 60, 109)] == pytest.approx([0.5, 1, 0.5, 0], abs=1e-3)
