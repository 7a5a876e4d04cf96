"""Indices that miss their table and integers that wrap are refused, unless the loss masks them."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from support import assert_close

import gdjax as gd

IDS = np.arange(40) % 4
Y = 1.0 + IDS


def with_id(value, row=23):
    ids = IDS.copy()
    ids[row] = value
    return ids


def fit(read, ids, y=Y, **options):
    def loss(means, ids, y):
        return jnp.mean((read(means, ids) - y) ** 2)

    options = {"learning_rate": 1.0, "steps": 30} | options
    return gd.minimize(loss, np.zeros(4), (ids, y), **options)


READS = {
    "index": lambda t, i: t[i],
    "take": jnp.take,
    "take_along_axis": lambda t, i: jnp.take_along_axis(t, i, 0),
    "vmap": lambda t, i: jax.vmap(lambda j: t[j])(i),
    "scan": lambda t, i: jax.lax.scan(lambda c, j: (c, t[j]), 0.0, i)[1],
    "cond": lambda t, i: jax.lax.cond(t[0] < 9, lambda: t[i], lambda: 0.0 * i),
    "jit": lambda t, i: jax.checkpoint(jax.jit(lambda t, i: t[i]))(t, i),
    "two indices": lambda t, i: jnp.tile(t, (len(i), 1))[jnp.arange(len(i)), i],
    "identity matrix": lambda t, i: jnp.eye(4)[i] @ t,
    "through a table of ids": lambda t, i: t[jnp.array([0, 1, 2, 3])[i]],
    "a product that starts at zero": lambda t, i: t[i] * (1 + t[0]) / (1 + t[0]),
}


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_an_id_outside_the_table_is_named(read):
    assert_close(fit(read, IDS).params, np.arange(1.0, 5))
    for value in (4, -1):
        with pytest.raises(
            ValueError, match=rf"data\[0\] holds the integer {value} in row 23.*size 4"
        ):
            fit(read, with_id(value))


@pytest.mark.parametrize("batch_size", [1, 7, None])
def test_one_bad_id_is_found_among_large_targets(batch_size):
    with pytest.raises(ValueError, match="4 in row 39"):
        fit(READS["index"], with_id(4, 39), 1e9 * Y, batch_size=batch_size)


def test_validation_data_metrics_and_grids_of_data_are_checked():
    read, bad = READS["index"], (with_id(4), Y)
    with pytest.raises(ValueError, match=r"validation_data\[0\] holds the integer 4 in row 23"):
        fit(read, IDS, validation_data=bad, batch_size=8)
    with pytest.raises(ValueError, match=r"metrics\['m'\] computes the integer 4"):
        fit(read, IDS, metrics={"m": lambda t, i, y: jnp.mean(t[i + 1])})
    with pytest.raises(ValueError, match=r"grid\['data'\]\[1\]\[0\] holds the integer 4 in row 23"):
        gd.sweep(
            lambda t, i, y: jnp.mean((t[i] - y) ** 2),
            np.zeros(4),
            grid={"data": [(IDS, Y), bad]},
            learning_rate=1,
            steps=1,
        )


def test_ids_in_a_column_of_floats_or_in_a_file(tmp_path):
    def read(t, X):
        return t[X[:, 1].astype(int)]

    def table(ids):
        return pd.DataFrame({"size": 100 * Y, "town": ids})

    assert_close(fit(read, table(IDS)).params, np.arange(1.0, 5))
    with pytest.raises(ValueError, match="column 'town' holds the integer 4 in row 3"):
        fit(read, table(IDS + 1))
    with pytest.raises(ValueError, match="column 'town' holds nan in row 2"):
        fit(read, table(np.where(IDS == 2, np.nan, IDS)))
    np.save(tmp_path / "ids.npy", with_id(-1))
    with pytest.raises(ValueError, match="-1 in row 23"):
        fit(READS["index"], np.load(tmp_path / "ids.npy", mmap_mode="r"), batch_size=8)


@pytest.mark.parametrize("hold", [np.asarray, jnp.asarray])
def test_captured_and_written_indices_are_checked(hold):
    def call(loss):
        return gd.minimize(loss, np.ones(4), learning_rate=0.1, steps=1)

    for value in (4, -1):
        ids = hold(with_id(value))
        with pytest.raises(ValueError, match=f"captured holds the integer {value} in row 23"):
            call(lambda t, ids=ids: jnp.sum(t[ids]))
    with pytest.raises(ValueError, match=r"uses the integer 4.*size 4"):
        call(lambda t: t[4])
    left = hold(np.arange(4) - 1)  # A ring, on purpose.
    assert_close(call(lambda t: t[left].sum() + t[-1]).params, np.array([0.9, 0.9, 0.9, 0.8]))


LOSSES = {
    "one_hot": lambda z, y: optax.losses.softmax_cross_entropy(z, jax.nn.one_hot(y, 3)),
    "integer labels": optax.losses.softmax_cross_entropy_with_integer_labels,
}


def classify(error, labels):
    def loss(layers, X, y):
        return error(gd.models.mlp(layers, X), y).mean()

    start = gd.models.init_mlp(jax.random.key(0), [1, 5, 3])
    return gd.minimize(loss, start, (Y[:, None], labels), learning_rate=0.1, batch_size=8, epochs=1)


@pytest.mark.parametrize("error", LOSSES.values(), ids=LOSSES)
def test_labels_that_count_from_one(error):
    with pytest.raises(ValueError, match=r"data\[1\] holds the integer 3 in row 2.*0 to 2"):
        classify(error, np.arange(40) % 3 + 1)

    def masked(z, y):
        return jnp.where((y >= 0) & (y < 3), error(z, y), 0)

    ignored = classify(LOSSES["one_hot"], np.where(IDS == 3, -1, IDS))
    for padding in (3, -100):
        assert_close(classify(masked, np.where(IDS == 3, padding, IDS)).params, ignored.params)


def attend(t, i, y):
    weights = jax.nn.softmax(t[i] + jnp.where(i == -1, -1e9, 0))
    return weights @ jnp.where(i == -1, 1, (t[i] - y) ** 2)


MASKS = {
    "product": lambda t, i, y: jnp.sum((i >= 0) * (t[i] - y) ** 2),
    "where": lambda t, i, y: jnp.sum((t[i] - y) ** 2, where=i >= 0),
    "attention": attend,
    "a last row of zeros": lambda t, i, y: jnp.append(t, 0)[i] @ y,
    "fill": lambda t, i, y: t.at[i].get(mode="fill", fill_value=0, wrap_negative_indices=False) @ y,
    "segment_sum": lambda t, i, y: jax.ops.segment_sum(y, i, 4) @ t,
    "masked scatter": lambda t, i, y: jnp.zeros(4).at[i].add(y * (i >= 0)) @ t,
}


@pytest.mark.parametrize("loss", MASKS.values(), ids=MASKS)
def test_masked_padding_runs(loss):
    call = functools.partial(gd.minimize, loss, np.zeros(4), learning_rate=0.01, steps=3)
    padded = np.append(IDS, [-1, -1]), np.append(Y, [7, 7])
    assert_close(call(padded).params, call((IDS, Y)).params)


def test_a_stray_id_is_found_among_masked_padding():
    ids = np.where(IDS == 0, -1, with_id(4))
    with pytest.raises(ValueError, match="4 in row 23"):
        gd.minimize(MASKS["product"], np.zeros(4), (ids, Y), learning_rate=0.01, steps=1)


@pytest.mark.parametrize(
    ("read", "ids"),
    [
        (lambda t, i: t[i % 4], IDS - 8),
        (lambda t, i: t[jnp.where(i < 0, i + 4, i)], IDS - 4),
        (lambda t, i: t[i - 1], IDS + 1),
        (lambda t, i: t[jnp.clip(i, 0, 3)], with_id(9)),
        (functools.partial(jnp.take, mode="clip"), with_id(9)),
        (lambda t, i: t[(i * 1_000_001) % 4], IDS + 40_000),
        (lambda t, i: t[(i.astype("uint32") * np.uint32(2**31 + 1)) & 3], IDS),
    ],
)
def test_clipping_wrapping_and_hashing_on_purpose(read, ids):
    assert_close(fit(read, ids).params, np.arange(1.0, 5))


def test_scatters_that_lose_or_misplace_rows():
    def call(total, ids):
        return gd.minimize(
            lambda t, i, y: total(y, i) @ t, np.zeros(4), (ids, Y), learning_rate=1, steps=1
        )

    with pytest.raises(ValueError, match="4 in row 3"):
        call(lambda y, i: jax.ops.segment_sum(y, i, 4), IDS + 1)
    with pytest.raises(ValueError, match="-1 in row 23"):
        call(lambda y, i: jnp.zeros(4).at[i].add(y), with_id(-1))


PIXELS = np.array([[200, 130], [255, 100], [128, 128]], np.uint8)
LARGE = np.array([[3, 5], [70_000, 50_000], [2, 1]])


def mean_of(compute, data):
    def loss(p, x):
        return jnp.mean((p - compute(x)) ** 2)

    return float(gd.minimize(loss, 0, data, learning_rate=0.5, steps=1).params)


@pytest.mark.parametrize(
    ("compute", "data", "message"),
    [
        (lambda x: (x - 128) / 128, PIXELS, "column 1 holds the integer 100 in row 1.*uint8"),
        (lambda x: x[:, 0] + x[:, 1], PIXELS, "row 0.*addition.*uint8"),
        (lambda x: x.astype("int8"), PIXELS, "200 in row 0.*int8"),
        (lambda x: x @ x.T, PIXELS, "matrix product.*uint8"),
        (lambda x: x[:, 0] * x[:, 1], LARGE, "70000 in row 1.*product.*int32"),
        (lambda x: x[:, 0] * x[:, 1] // 1000, LARGE, "int32"),
        (lambda x: x[:, :1] ** 2, LARGE, "power 2"),
        (lambda x: (x[:, 0] << 8) + x[:, 1], PIXELS, "shift.*uint8"),
        (lambda x: 2**x / 1e9 + 5, np.array([3, 36]), "int32"),
        (lambda x: 10**x, np.array([3, 12]), "int32"),
        (lambda x: jnp.arange(2000) ** 3, LARGE, "power 3"),
        (lambda x: x.prod(axis=1), LARGE, "int32"),
        (lambda x: jnp.sum(20_000 * x), LARGE, "sum.*int32"),
    ],
)
def test_integers_that_wrap(compute, data, message):
    with pytest.raises(ValueError, match=message):
        mean_of(compute, data)


@pytest.mark.parametrize(
    ("compute", "data"),
    [
        (lambda x: x.astype("int32") - 128, PIXELS),
        (lambda x: jnp.where(x > 128, x - 128, 128 - x), PIXELS),
        (lambda x: x[:, 0] * x[:, 1], np.array([[70_000, 1], [2, 70_000]])),
    ],
)
def test_integers_that_fit_or_are_masked(compute, data):
    assert mean_of(compute, data) == pytest.approx(np.mean(compute(data.astype(float))))


def test_clean_integers_compile_nothing_more(compilations):
    def count(read, ids):
        with compilations() as seen:
            fit(read, ids[:37], Y[:37])
        return len(seen)

    plain = count(lambda t, x: t[0] * x / 9, 1.0 * IDS)
    assert (
        count(lambda t, i: t[i], IDS) == count(lambda t, i: t[0] * (2 * i - 1) / 19, IDS) == plain
    )


def test_the_check_respects_the_losss_own_rules():
    padded = with_id(-1), Y

    def frozen_zero_row(p, i, y):
        return jnp.mean((jax.lax.stop_gradient(p["table"])[i] * p["w"] - y) ** 2)

    def on_the_simplex(t, i, y):
        return MASKS["product"](eqx.error_if(t, abs(t.sum() - 1) > 1e-4, "off it"), i, y)

    def keyed(t, i, y):
        noise = jax.vmap(jax.random.normal)(jax.random.split(jax.random.key(0), 4)[i])
        return MASKS["product"](t, i, y + noise)

    def nan_filled(t, i, y):
        return jnp.nansum(jnp.take(t, jnp.where(i < 0, 9, i)))

    for loss, start in (
        (frozen_zero_row, {"table": np.array([1.0, 2, 3, 4, 0]), "w": 0.0}),
        (on_the_simplex, np.full(4, 0.25)),
        (keyed, np.zeros(4)),
        (nan_filled, np.zeros(4)),
    ):
        assert gd.minimize(loss, start, padded, learning_rate=0, steps=1).status == "completed"


def test_a_bad_id_is_found_at_the_edge_of_the_losss_domain():
    def loss(p, i, y):
        return jnp.mean((p[0][i] - y) ** 2) / jnp.sqrt(p[1] - 1)

    with pytest.raises(ValueError, match="4 in row 3"):
        gd.minimize(loss, (np.zeros(4), 1.001), (IDS + 1, Y), learning_rate=0, steps=1)


def test_bins_beyond_the_table():
    assert_close(
        fit(lambda t, x: t[jnp.digitize(x, jnp.arange(1, 4))], IDS + 0.5).params, np.arange(1.0, 5)
    )
    with pytest.raises(ValueError, match=r"row 3.*computes the integer 4"):
        fit(lambda t, x: t[jnp.digitize(x, jnp.arange(4))], IDS + 0.5)
