import numpy as np
from scipy import stats

from foveal.rng import _splitmix, derive, derive_each, uniforms


def test_splitmix_matches_its_published_outputs():
    outputs = _splitmix(np.uint64(1234567), np.arange(3, dtype=np.uint64))
    assert outputs.tolist() == [6457827717110365317, 3203168211198807973, 9817491932198370423]


def test_every_part_of_a_key_matters():
    keys = {derive(0, "a", 1, 2), derive(1, "a", 1, 2), derive(0, "b", 1, 2), derive(0, "a", 2, 1)}
    assert len(keys) == 4


def test_a_samples_draws_ignore_its_neighbours():
    keys = derive_each(0, "sample", np.arange(10))
    assert np.array_equal(uniforms(keys, "x", 3)[4:6], uniforms(keys[4:6], "x", 3))


def test_draws_are_uniform_and_independent_between_purposes():
    keys = derive_each(0, "sample", np.arange(20_000))
    first, second = uniforms(keys, "flip", 1)[:, 0], uniforms(keys, "shift", 1)[:, 0]
    assert stats.kstest(first, "uniform").pvalue > 0.01
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03
