"""Sparse rows give the result of dense ones, at a cost that follows their entries."""

import by_hand
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from by_hand import START, assert_as_by_hand, plain_loss
from jax.experimental.sparse import BCOO, BCSR
from support import assert_close, assert_same_run

import gdjax as gd
from gdjax._host import programs

X, y = by_hand.DATA
COUNTS = np.where(np.abs(X) > 1, np.round(X), 0)


def with_duplicates(dense):
    rows, columns = np.tile(np.nonzero(dense), 2)
    return scipy.sparse.coo_array((dense[rows, columns] / 2, (rows, columns)), dense.shape)


KINDS = {
    "csr_matrix": scipy.sparse.csr_matrix,
    "csc_array of float64": lambda x: scipy.sparse.csc_array(x.astype(float)),
    "integers": lambda x: scipy.sparse.lil_array(x.astype(int)),
    "duplicates": with_duplicates,
    "padded BCOO": lambda x: BCOO.fromdense(x, nse=x.size),
    "batched BCOO": lambda x: BCOO.fromdense(x, n_batch=1),
    "BCSR": BCSR.fromdense,
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_equals_its_dense_array(kind):
    def loss(params, X, y):
        assert isinstance(X, BCOO)
        return plain_loss(params, X, y)

    options = {"learning_rate": 0.1, "steps": 5}
    run = gd.minimize(loss, START, (KINDS[kind](COUNTS), y), **options)
    assert_as_by_hand(run, by_hand.train(plain_loss, START, (COUNTS, y), **options))


def uneven(rows, columns, seed):
    """Some rows are empty, one is long, and one is full."""
    rng = np.random.default_rng(seed)
    lengths = np.concatenate([[columns, 40], rng.integers(0, 4, rows - 2)])
    indices = np.concatenate([rng.choice(columns, n, replace=False) for n in lengths])
    values = rng.normal(size=len(indices)) / np.sqrt(np.repeat(lengths, lengths))
    return scipy.sparse.csr_array(
        (values, indices, np.append(0, lengths.cumsum())), (rows, columns)
    )


def squares(w, X, y):
    return jnp.mean((jnp.tanh(X @ w) - y) ** 2)


@pytest.mark.slow
def test_uneven_rows_in_a_grid_of_data_and_seeds_equal_dense_ones():
    matrices, w = [uneven(44, 500, seed) for seed in range(2)], np.zeros(500, np.float32)
    grid = {"data": [(matrix, y) for matrix in matrices], "seed": [0, 1]}
    options = {"learning_rate": 0.3, "steps": 25, "batch_size": 4}
    for number, run in enumerate(gd.sweep(squares, w, grid=grid, **options)):
        dense = matrices[number // 2].toarray(), y
        assert_as_by_hand(run, by_hand.train(squares, w, dense, seed=number % 2, **options))


@pytest.mark.slow
def test_line_searches_gtol_and_metrics_take_sparse_rows():
    matrix, w = uneven(44, 500, 0), np.zeros(500, np.float32)
    options = {"optimizer": optax.lbfgs(), "gtol": 1e-9, "steps": 3, "metrics": {"m": squares}}
    runs = (gd.minimize(squares, w, (x, y), **options) for x in (matrix, matrix.toarray()))
    assert_same_run(*runs, 1e-3, 1e-5)
    assert gd.check_grad(squares, w + 0.1, (matrix, y))


def test_memory_follows_the_entries_when_one_row_is_full(monkeypatch):
    monkeypatch.setattr(programs, "_programs", cache := programs.Cache(64))
    matrix, capacities = uneven(20_000, 200_000, 0), set()

    def loss(w, X, y):
        capacities.add(X.nse)
        return squares(w, X, y)

    data = matrix, np.ones(20_000)
    run = gd.minimize(loss, np.zeros(200_000), data, learning_rate=1, batch_size=32, steps=3)
    assert run.loss == pytest.approx(np.mean((np.tanh(matrix @ run.params) - 1) ** 2))
    (compiled,) = cache._values.values()
    for used in (x.memory_analysis() for x in (compiled.advance, compiled.score)):
        assert used.temp_size_in_bytes + used.argument_size_in_bytes < 100 * matrix.nnz
    assert min(capacities) < 100


def test_a_bad_label_beside_sparse_rows_is_found():
    def loss(params, X, labels):
        return jnp.mean((X @ params["hidden"] - jax.nn.one_hot(labels, 4)) ** 2)

    data = scipy.sparse.csr_array(COUNTS), np.where(np.arange(44) == 21, 4, 0)
    with pytest.raises(ValueError, match="holds the integer 4 in row 21"):
        gd.minimize(loss, START, data, learning_rate=0.1, batch_size=8, epochs=1)


def test_the_built_in_models_take_sparse_rows():
    line, matrix = {"w": np.ones(3), "b": 1.0}, scipy.sparse.csr_array(COUNTS)
    run = gd.minimize(gd.models.linear_loss, line, (matrix, y), learning_rate=0.1, steps=1)
    slope = COUNTS.T @ (COUNTS.sum(axis=1) + 1 - y) / len(y)
    assert_close(run.params["w"], 1 - 0.1 * slope)
    assert_close(gd.models.linear_gradient(line, matrix, y)["w"], slope)


def test_the_users_matrix_is_left_as_it_was():
    matrix = scipy.sparse.csr_array(([1.0, 2.0, 3.0], [2, 0, 2], [0, 3]), (1, 3))
    run = gd.minimize(lambda w, X: (X @ w).sum(), np.zeros(3), matrix, learning_rate=1, steps=1)
    assert_close(run.params, np.array([-2, 0, -4]))
    assert list(matrix.indices) == [2, 0, 2]


def test_what_cannot_work_is_named():
    def fit(matrix, **options):
        return gd.minimize(plain_loss, START, (matrix, y), learning_rate=0.1, steps=1, **options)

    with pytest.raises(ValueError, match=r"shaped like data, \('sparse\(44, 3\)'"):
        fit(scipy.sparse.csr_array(X), validation_data=(X, y))
    with pytest.raises(ValueError, match=r"have shapes \(44, 2\) and \(44, 3\)"):
        fit(scipy.sparse.csr_array(X), validation_data=(scipy.sparse.csr_array(X[:, :2]), y))
    with pytest.raises(TypeError, match="traced sparse matrix"):
        jax.jit(fit)(BCOO.fromdense(X))
