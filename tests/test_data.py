"""Data as users hold it gives the result of clean arrays, or a message that names the cause."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
from support import DATA, HELD_OUT, START, assert_same_run, fit, linear_loss, sweep

import gdjax as gd

X, y = DATA
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])

VERBS = {
    "minimize": lambda loss, data: fit(data, loss),
    "sweep": lambda loss, data: sweep({"learning_rate": [0.01, 0.1]}, data, loss),
    "check_grad": lambda loss, data: gd.check_grad(loss, START, data),
}
each_verb = pytest.mark.parametrize("call", VERBS.values(), ids=VERBS)


def predict(params, X):
    return X @ params["w"] + params["b"]


def squares(params, X, y):
    return jnp.mean((predict(params, X) - y) ** 2)


def with_value(array, index, value):
    changed = np.array(array)
    changed[index] = value
    return changed


@pytest.mark.parametrize(
    "data",
    [
        (FRAME, pd.Series(y, index=range(100, 150))),
        (FRAME.convert_dtypes(), y.astype(object)),
        (FRAME.convert_dtypes(dtype_backend="pyarrow"), pd.Series(y, dtype="Float64")),
        (pa.Table.from_pandas(FRAME), pa.chunked_array([y])),
        (FRAME.astype({"b": "Float64"}), np.ma.masked_array(y)),
        (X.tolist(), y.tolist()),
        (list(map(tuple, X)), y.astype(">f8")),
        (np.asfortranarray(X), np.repeat(y, 2)[::2]),
        (np.broadcast_to(X, X.shape), jnp.asarray(y)),
    ],
)
def test_containers_give_the_same_result(data):
    assert_same_run(fit(data), fit())


def test_booleans_and_integers_are_numbers():
    frame = FRAME.assign(a=X[:, 0] > 0, b=X[:, 1].astype(int))
    assert_same_run(fit((frame, y > 0)), fit((frame.to_numpy(float), 1.0 * (y > 0))), 1e-6)


def test_other_pytrees_are_one_argument():
    run = fit({"x": X, "y": y}, lambda p, batch: linear_loss(p, batch["x"], batch["y"]))
    assert_same_run(run, fit())


def test_the_users_arrays_are_not_changed():
    data, start = (X.astype(np.float32), jnp.asarray(y)), gd.models.init_linear(3)
    before = jax.tree.map(np.array, (data, start))
    fit(data, params=start)
    assert jax.tree.all(jax.tree.map(np.array_equal, (data, start), before))


def test_validation_columns_are_matched_by_name():
    held = pd.DataFrame(HELD_OUT[0], columns=FRAME.columns)
    run = fit((FRAME, y), validation_data=(held[["c", "a", "b"]], HELD_OUT[1]))
    assert_same_run(run, fit(validation_data=HELD_OUT))
    table = pa.Table.from_pandas(held[["c", "a", "b"]])
    for features in (FRAME, pa.Table.from_pandas(FRAME)):
        assert_same_run(fit((features, y), validation_data=(table, HELD_OUT[1])), run)
    with pytest.raises(ValueError, match=r"lacks \['c'\] and adds \['d'\]"):
        fit((FRAME, y), validation_data=(held.rename(columns={"c": "d"}), HELD_OUT[1]))


@each_verb
@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((X, y[:-1]), r"data\[0\] has 50 and data\[1\] has 49"),
        ((X[:0], y[:0]), "no rows"),
        ((X, 3.0), r"data\[1\] must be an array with rows"),
        (([[1, 2, 3], [4]], [1, 2]), "different lengths"),
        ((FRAME.assign(c="inland"), y), "column 'c' holds text.*get_dummies"),
        ((FRAME.assign(c=pd.Timestamp("2020-01-01")), y), "column 'c' holds a datetime"),
        (([[1, "2", 3]], [1]), "column 1 holds text"),
        ((scipy.sparse.csr_array(with_value(X, (41, 2), np.nan)), y), "2 holds nan in row 41"),
        ((X, scipy.sparse.coo_array(y)), r"data\[1\] is sparse, so it must be a matrix"),
        (((row for row in X), y), r"data\[0\] .* got a generator .* Join several with zip"),
        ("houses.csv", "read it first"),
        (fit, "got a function .* Call it"),
        (types.MappingProxyType({"X": X}), r"Pass dict\(...\) of it"),
        (({1, 2}, y), "A set has no order"),
        (object(), "A loader needs __iter__"),
        ((with_value(X, (41, 2), np.nan), y), r"data\[0\], column 2 holds nan in row 41"),
        ((X, with_value(y, 49, np.inf)), r"data\[1\] holds inf in row 49"),
        ((FRAME.convert_dtypes().mask(X[7, 1] == FRAME), y), "column 'b' holds nan in row 7"),
        ((pa.table({"a": y, "b": [None, *y[1:]], "c": y}), y), "column 'b' holds nan in row 0"),
        ((X, np.ma.masked_equal(y, y[3])), "nan in row 3"),
        ((X, [*y[:-1], None]), "nan in row 49"),
        ([X, y], "A tuple such as"),
        ((FRAME.sort_values("a"), pd.Series(y)), r"different orders.*y.loc\[X.index\]"),
        ((X[:, :2], y), r"params\['w'\] \(3,\).*data of shapes \(\d+, 2\)"),
    ],
)
def test_bad_data_is_named(call, data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(squares, data)


@pytest.mark.parametrize(
    ("held_out", "message"),
    [
        ((X[:0], y[:0]), "validation_data is empty"),
        (X, "shaped like data"),
        ((X[:, :2], y), r"\(50, 2\) and \(50, 3\)"),
        ((with_value(X, (4, 1), np.nan), y), r"validation_data\[0\], column 1 holds nan in row 4"),
    ],
)
def test_bad_validation_data_is_named(held_out, message):
    with pytest.raises(ValueError, match=message):
        fit(validation_data=held_out)


@pytest.mark.parametrize(
    "column", [1.7e9 + np.arange(50.0), np.full(50, 1e300), 1e6 + np.linspace(0, 0.1, 50)]
)
def test_a_column_that_float32_would_ruin_is_refused(column):
    with pytest.raises(ValueError, match=r"column 'b' runs from.*Centre.*jax_enable_x64"):
        fit((FRAME.assign(b=column), y))


@pytest.mark.parametrize("start", [2**31, 1_700_000_000])
def test_integers_that_would_be_ruined_are_refused(start):
    with pytest.raises(ValueError, match=r"data\[0\], column 0 runs from.*jax_enable_x64"):
        fit((start + np.arange(150).reshape(50, 3), y))


@pytest.mark.parametrize(
    "column", [np.full(50, 0.1), 2000.0 + np.arange(50) % 2, X[:, 0] * 1e-50, 1.7e9 + 1e6 * X[:, 0]]
)
def test_ordinary_float64_is_cast_without_a_word(column):
    assert fit((FRAME.assign(b=column), y), learning_rate=0).status == "completed"


def test_large_integers_that_stay_integers_are_exact():
    times = 1_700_000_000 + np.arange(20)
    run = gd.minimize(
        lambda p, t: jnp.mean((t - 1_700_000_000 - p) ** 2), 0, times, learning_rate=0.5, steps=1
    )
    assert run.params == pytest.approx(9.5)


@pytest.mark.parametrize("power", [lambda a: a**2, jnp.square, lambda a: (a * a)[:, None]])
def test_integer_powers_must_fit(power):
    def loss(p, a):
        return jnp.mean((p - power(a)) ** 2)

    def mean(values):
        return gd.minimize(loss, 0, np.array(values), learning_rate=0.5, steps=1).params

    assert mean([-46_340, 0]) == pytest.approx(46_340**2 / 2)
    with pytest.raises(ValueError, match=r"integer -46341.*power 2.*astype\(float\)"):
        mean([-46_341, 0])


@pytest.mark.parametrize(
    ("index", "target_index"), [(np.arange(50)[::-1],) * 2, (np.arange(50) + 7, None)]
)
def test_an_index_that_agrees_or_is_unrelated_pairs_by_position(index, target_index):
    assert_same_run(fit((FRAME.set_axis(index), pd.Series(y, target_index))), fit())


def test_x64_keeps_timestamps(x64):
    run = gd.minimize(
        lambda p, t: jnp.mean((t - p) ** 2), 0, 1.7e9 + np.arange(20.0), learning_rate=0.5, steps=1
    )
    assert float(run.params) == pytest.approx(1.7e9 + 9.5, abs=1e-5)


def test_masking_missing_values():
    def right(params, X, y):
        return jnp.mean(jnp.where(jnp.isnan(y), 0, predict(params, X) - jnp.nan_to_num(y)) ** 2)

    def wrong(params, X, y):
        return jnp.mean(jnp.where(jnp.isnan(y), 0, (predict(params, X) - y) ** 2))

    data = X, with_value(y, 5, np.nan)
    assert fit(data, right, epochs=20).loss < 0.02
    with pytest.raises(gd.DivergedError):
        fit(data, right, learning_rate=1e6)
    with pytest.raises(ValueError, match=r"nan in row 5.*gradient"):
        fit(data, wrong)


ACCIDENTS = {
    "column target": (squares, y[:, None]),
    "one-column frame": (squares, pd.DataFrame({"target": y})),
    "column prediction": (lambda p, X, y: jnp.mean((X @ p["w"].reshape(3, 1) - y) ** 2), y),
    "inner jit": (jax.jit(squares), y[:, None]),
    "where": (lambda p, X, y: jnp.where(y > 0, predict(p, X), 0).mean(), y[:, None]),
    "optax": (
        lambda p, X, y: optax.losses.sigmoid_binary_cross_entropy(predict(p, X), y).mean(),
        y[:, None] > 0,
    ),
    "row of predictions": (lambda p, X, y: jnp.mean((p["w"][None] @ X.T - y) ** 2), y[:, None]),
    "reshaped row": (lambda p, X, y: jnp.mean((predict(p, X)[None] - y) ** 2), y[:, None]),
    "transposed row": (lambda p, X, y: jnp.mean(((X @ p["w"][:, None]).T - y) ** 2), y[:, None]),
    "generalised least squares": (
        lambda p, X, y: ((predict(p, X) - y).T @ jnp.eye(len(y)) @ (predict(p, X) - y)).mean(),
        y[:, None],
    ),
    "an ensemble": (
        lambda p, X, y: jax.vmap(lambda s: squares(p, s * X, y))(jnp.arange(3.0)).mean(),
        y[:, None],
    ),
    "an ensemble of columns": (
        lambda p, X, y: jax.vmap(lambda w: jnp.tanh(X @ w) - y)(
            jnp.stack([p["w"][:, None]] * 2)
        ).mean(),
        y,
    ),
    "stacked columns": (
        lambda p, X, y: jnp.mean((X @ jnp.stack([p["w"][:, None]] * 3) - y) ** 2),
        y,
    ),
    "sliced": (lambda p, X, y: jnp.mean((predict(p, X) - X[:, -1:]) ** 2), y),
}


@each_verb
@pytest.mark.parametrize("name", ACCIDENTS)
def test_accidental_broadcast_is_refused(call, name):
    loss, target = ACCIDENTS[name]
    is_row = name in ("row of predictions", "reshaped row", "transposed row")
    partner = r"\(1, (8|50)\)" if is_row else r"\((8|50),\)"
    with pytest.raises(ValueError, match=rf"\((8|50), 1\).*{partner}.*b\[None, :\]"):
        call(loss, (X, target))


def test_accidental_broadcast_is_found_in_sgd_captured_data_and_metrics():
    with pytest.raises(ValueError, match="broadcasts"):
        fit((X, y[:, None]), squares, batch_size=1)
    with pytest.raises(ValueError, match=r"\(50, 1\)"):
        fit(None, lambda p: squares(p, X, y[:, None]), batch_size=None)
    for target in (y, jnp.asarray(y)):
        for wrap in (lambda f: f, jax.jit):
            with pytest.raises(ValueError, match=r"\(50, 1\)"):
                fit(None, wrap(lambda p, y=target: squares(p, X, y[:, None])), batch_size=None)
    with pytest.raises(ValueError, match=r"\(7, 1\)"):
        fit((X, y[:, None]), lambda p, X, y: squares(p, X[:-1], y[1:]))
    with pytest.raises(ValueError, match=r"metrics\['m'\]"):
        fit(metrics={"m": lambda p, X, y: squares(p, X, y[:, None])})


def squared_distances(A, B):
    return (A**2).sum(1, keepdims=True) + (B**2).sum(1) - 2 * A @ B.T


def cosines(A, B):
    return A @ B.T / (jnp.linalg.norm(A, axis=1, keepdims=True) * jnp.linalg.norm(B, axis=1))


MEANT = {
    "pairs": lambda a, y: a[:, None] - y[None, :],
    "itself": lambda a, y: a[:, None] - a,
    "column and row": lambda a, y: a.reshape(-1, 1) - y.reshape(1, -1),
    "outer": lambda a, y: jnp.outer(a[:, None], y) + jnp.subtract.outer(a, y),
    "gram": lambda a, y: a[:, None] @ a[:, None].T,
    "vmap": lambda a, y: (
        jax.vmap(lambda u: u - y)(a) + jax.vmap(lambda u: jax.vmap(lambda v: u * v)(y))(a)
    ),
    "layer as wide as the batch": lambda a, y: a[:, None] * jnp.arange(8.0) + jnp.ones(8),
    "transposed": lambda a, y: (a[:, None] + 1) - (y[:, None] + 1).T,
    "inside a call": lambda a, y: (
        jnp.logaddexp(y[:, None], a[None]) + jnp.where(y[:, None] > 0, a[None], 0)
    ),
    "squared distances": lambda a, y: squared_distances(
        jnp.stack([a, y], 1), jnp.stack([y, y**2], 1)
    ),
    "cosines": lambda a, y: cosines(jnp.stack([a, y], 1), jnp.stack([y, y**2], 1)),
    "row and column biases": lambda a, y: a[:, None] + 2 * y - jnp.outer(y, y),
    "kernel": lambda a, y: jnp.exp(-((a[:, None] - 2 * y) ** 2)) + jnp.eye(len(y)),
    "parts of the batch": lambda a, y: a[1:, None] - a[:-1],
    "row scaling": lambda a, y: jax.nn.softmax(a[:, None] * y[None]) * a[:, None] + y,
}


@pytest.mark.parametrize("pairs", MEANT.values(), ids=MEANT)
@pytest.mark.parametrize("stacked", [None, (0, None), (None, 0), (0, 0)])
def test_meant_pairs_run(pairs, stacked):
    data, start = (X[:8], y[:8]), {"w": np.ones(3), "b": 0.0}

    def loss(params, X, y):
        both = predict(params, X), y
        if not stacked:
            return jnp.mean(pairs(*both) ** 2)
        stacks = (
            x if axis is None else jnp.stack([x, -x]) for x, axis in zip(both, stacked, strict=True)
        )
        return jnp.mean(jax.vmap(pairs, stacked)(*stacks) ** 2)

    if stacked:  # The guard acts while the loss is traced, so there is no need to compile.
        assert jax.eval_shape(lambda: fit(data, loss, start, steps=0).loss).shape == ()
    else:
        run = fit(data, loss, start, steps=0)
        assert run.loss == pytest.approx(float(loss(start, *map(jnp.asarray, data))), rel=1e-5)


@pytest.mark.parametrize("pairs", ["pairs", "column and row", "inside a call", "squared distances"])
@pytest.mark.parametrize("order", [1, -1])
def test_meant_pairs_run_on_captured_numpy_arrays(pairs, order):
    def loss(params):
        return jnp.mean(MEANT[pairs](*(predict(params, jnp.asarray(X)), y)[::order]) ** 2)

    assert fit(None, loss, batch_size=None, steps=0).status == "completed"


@pytest.mark.parametrize("spare", [np.ones(50), np.ones((50, 0))])
def test_the_loss_may_ignore_some_data(spare):
    assert_same_run(fit((*DATA, spare), lambda p, X, y, _: linear_loss(p, X, y)), fit(), 1e-5)


@pytest.mark.parametrize("is_captured", [False, True])
def test_row_and_column_biases_fit_a_square_matrix(is_captured):
    matrix = y[:6, None] + X[:6, 0]

    def loss(p, matrix=matrix):
        return jnp.mean((p["row"][:, None] + p["column"] - matrix) ** 2)

    start, data = {"row": np.zeros(6), "column": np.zeros(6)}, None if is_captured else matrix
    assert gd.minimize(loss, start, data, learning_rate=1, steps=50).loss < 1e-10


@pytest.mark.parametrize("dtype", ["Float64", "Int64", "boolean", "float64[pyarrow]"])
def test_nullable_columns_are_not_read_as_objects(dtype, monkeypatch):
    frame = (FRAME > 0).astype(float)
    expected = fit((frame, y))
    monkeypatch.delattr("gdjax._data.columns._from_objects")
    assert_same_run(fit((frame.astype(dtype), y)), expected, 1e-6)
    with pytest.raises(ValueError, match="column 'a' holds nan in row 0"):
        fit((frame.astype(dtype).shift(), y))


def test_big_endian_parameters():
    start = {"w": np.zeros(3, ">f8"), "b": np.zeros((), ">f4"), "n": np.ones(1, ">i4")}
    run = fit(loss=lambda p, X, y: linear_loss(p, X, y) * jnp.asarray(p["n"])[0], params=start)
    assert run.loss == pytest.approx(fit().loss)
    runs = gd.sweep(
        jnp.square, None, grid={"params": np.ones(2, ">f8")}, learning_rate=0.25, steps=1
    )
    assert runs.params.tolist() == [0.5, 0.5]
