import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from foveal.data.stream import SampleStream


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
        SampleStream(count, seed).requests(range(count), batch, range(0, batch, micro), micro)
    )
    assert {len(request.indices) for request in requests} == {micro}
    epochs = np.concatenate([request.indices for request in requests]).reshape(batch, count)
    assert (np.sort(epochs) == np.arange(count)).all()
    keys = np.concatenate([request.keys for request in requests])
    assert len(set(keys.tolist())) == len(keys)


def test_epochs_and_seeds_have_their_own_orders():
    orders = [
        SampleStream(20, seed).indices(20 * e, 20 * e + 20) for seed in (0, 1) for e in (0, 1)
    ]
    assert len({tuple(order) for order in orders}) == 4
