"""A grid of data sets of different lengths shares a few programs."""

import by_hand
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from by_hand import START, assert_as_by_hand, masked_loss, plain_loss, waves

import gdjax as gd

OPTIONS = {"learning_rate": 0.1, "steps": 5}
SETS = [waves(rows, seed=rows) for rows in (12, 7)]


def test_hundreds_of_lengths_compile_few_programs(compilations):
    def loss(p, t, y, mask):
        """It is not finite on padding of zeros."""
        return jnp.mean((p[0] * jnp.log(t) + p[1] - y) ** 2, where=mask)

    times = [np.linspace(0.5, 2, rows) for rows in range(20, 301)]
    sets = [(t, np.sin(len(t) * t)) for t in times]
    with compilations() as seen:
        runs = gd.sweep(loss, [0, 0], grid={"data": sets}, learning_rate=0.7, steps=200)
    assert len(seen) < 6
    expected = np.array([np.polyfit(np.log(t), y, 1) for t, y in sets])
    assert np.asarray(runs.params) == pytest.approx(expected, abs=1e-4)


def test_padding_at_most_triples_the_rows():
    def loss(p, x, mask):
        return jnp.mean((x - p) ** 2, where=mask), {"padded": len(mask), "real": mask.sum()}

    lengths = [5000, *range(1, 60)]
    runs = gd.sweep(loss, 0.0, grid={"data": [np.ones(n) for n in lengths]}, **OPTIONS)
    assert [run.history["real"][0] for run in runs] == lengths
    assert sum(run.history["padded"][0] for run in runs) <= 3 * sum(lengths)


def test_a_metric_without_a_mask_never_sees_padding():
    metrics = {"plain": plain_loss}
    for run in gd.sweep(masked_loss, START, grid={"data": SETS}, metrics=metrics, **OPTIONS):
        assert run.history["plain"] == pytest.approx(run.history["loss"])


@pytest.mark.slow
@pytest.mark.parametrize(("convert", "size"), [(np.asarray, 4), (scipy.sparse.csr_array, None)])
def test_mini_batches_and_sparse_rows_equal_their_own_runs(convert, size):
    grid = {"data": [(convert(X), y) for X, y in SETS]}
    runs = gd.sweep(masked_loss, START, grid=grid, batch_size=size, **OPTIONS)
    for run, data in zip(runs, SETS, strict=True):
        assert_as_by_hand(run, by_hand.train(plain_loss, START, data, batch_size=size, **OPTIONS))


def test_a_nan_is_named_by_its_own_row():
    spoiled = SETS[1][0], np.where(np.arange(7) == 2, np.nan, SETS[1][1])
    with pytest.raises(ValueError, match=r"grid\['data'\]\[1\]\[1\] holds nan in row 2"):
        gd.sweep(masked_loss, START, grid={"data": [SETS[0], spoiled]}, **OPTIONS)


def test_a_loss_that_ignores_its_mask_is_refused():
    with pytest.raises(ValueError, match="ignores the mask"):
        gd.sweep(lambda p, X, y, mask: plain_loss(p, X, y), START, grid={"data": SETS}, **OPTIONS)
