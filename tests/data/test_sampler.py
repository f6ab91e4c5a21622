import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.data.loading.sampler import StepSampler


@settings(derandomize=True, max_examples=50, deadline=None)
@given(
    count=st.integers(1, 40),
    micro=st.integers(1, 9),
    slots=st.integers(1, 4),
    seed=st.integers(0, 9),
)
def test_every_step_is_full_and_every_sample_comes_once_an_epoch(count, micro, slots, seed):
    batch = micro * slots
    requests = list(
        StepSampler(count, seed).requests(range(count), batch, range(0, batch, micro), micro)
    )
    assert {len(request.indices) for request in requests} == {micro}
    epochs = np.concatenate([request.indices for request in requests]).reshape(batch, count)
    assert (np.sort(epochs) == np.arange(count)).all()
    keys = np.concatenate([request.keys for request in requests])
    assert len(set(keys.tolist())) == len(keys)


def test_epochs_and_seeds_have_their_own_orders():
    orders = [StepSampler(20, seed).indices(20 * e, 20 * e + 20) for seed in (0, 1) for e in (0, 1)]
    assert len({tuple(order) for order in orders}) == 4


def test_repeats_come_side_by_side_and_the_epoch_keeps_its_length():
    order = StepSampler(20, 0, repeats=3).indices(0, 20)
    assert np.array_equal(order, StepSampler(20, 0).indices(0, 7).repeat(3)[:20])


def test_balance_draws_the_classes_equally_and_their_samples_evenly():
    labels = np.repeat([0, 1, 2], [2, 10, 78])
    sampler = StepSampler(90, 0, balance=labels)
    first = sampler.indices(0, 90)
    assert np.bincount(labels[first]).tolist() == [30, 30, 30]
    assert np.bincount(first)[:12].tolist() == [15] * 2 + [3] * 10
    assert set(sampler.indices(0, 90 * 30).tolist()) == set(range(90))
