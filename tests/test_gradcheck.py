import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import DATA, linear_loss, regression

import gdjax as gd

POINT = {"w": np.array([0.3, -0.2, 0.1]), "b": 0.7}


@pytest.mark.parametrize(
    ("rows", "features", "degree"),
    [(1, 1, 1), (2, 7, 1), (33, 1, 5), (200, 13, 1), (64, 3, 3), (5, 40, 2)],
)
def test_hand_derived_linear_gradient(rows, features, degree, x64):
    X, y = regression(rows, features)
    X = np.hstack([X**power for power in range(1, degree + 1)])
    params = {"w": np.random.default_rng(1).normal(size=X.shape[1]), "b": 0.3}
    report = gd.check_grad(linear_loss, params, (X, y), against=gd.models.linear_gradient)
    assert report
    assert report.max_error < 1e-10

    def mean_square(params, X, y):
        return jnp.mean((gd.models.linear(params, X) - y) ** 2)

    def twice_by_rows(params, X, y):
        errors = np.asarray(X @ params["w"] + params["b"] - y)
        return {
            "w": 2 * sum(e * x for e, x in zip(errors, np.asarray(X), strict=True)) / rows,
            "b": 2 * errors.mean(),
        }

    assert gd.check_grad(mean_square, params, (X, y), against=twice_by_rows).max_error < 1e-10


def spoiled(change):
    """The linear loss, with `change` applied to its gradient."""
    identity = jax.custom_vjp(lambda p: p)
    identity.defvjp(lambda p: (p, None), lambda _, gradient: (change(gradient),))
    return lambda params, X, y: linear_loss(identity(params), X, y)


CHANGES = {
    "agrees": lambda g: g,
    "constant factor": lambda g: jax.tree.map(lambda x: 2 * x, g),
    "only in sign": lambda g: jax.tree.map(jnp.negative, g),
    "params['w'][1]": lambda g: g | {"w": g["w"].at[1].multiply(1.01)},
    "nan": lambda g: g | {"b": g["b"] * jnp.nan},
}


@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
@pytest.mark.parametrize("words", CHANGES)
def test_wrong_gradients_fail_at_any_scale(words, scale):
    def against(*arguments):
        return jax.tree.map(
            lambda x: scale * x, CHANGES[words](gd.models.linear_gradient(*arguments))
        )

    for report in (
        gd.check_grad(lambda *a: scale * linear_loss(*a), POINT, DATA, against=against),
        gd.check_grad(lambda *a: scale * spoiled(CHANGES[words])(*a), POINT, DATA),
    ):
        assert bool(report) == (words == "agrees")
        assert words in report.message
        assert ("constant factor" in report.message) == (words == "constant factor")
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("against", [None, gd.models.linear_gradient])
def test_passes_at_the_minimum(against):
    *w, b = np.linalg.lstsq(np.column_stack([DATA[0], np.ones(50)]), DATA[1])[0]
    assert gd.check_grad(linear_loss, {"w": np.array(w), "b": b}, DATA, against=against)


def network_loss(params, X, y):
    return jnp.mean((gd.models.mlp(params, X) - y) ** 2)


def test_relu_network_passes_even_on_a_kink():
    params = gd.models.init_mlp(jax.random.key(0), [3, 40, 20, 1])
    X, y = regression(200)
    assert gd.check_grad(network_loss, params, (X, y))
    X[::5] = 0
    report = gd.check_grad(network_loss, params, (X, y))
    assert report
    assert "kink" in report.message


def test_one_wrong_entry_among_thousands_is_found():
    identity = jax.custom_vjp(lambda w: w)
    identity.defvjp(lambda w: (w, None), lambda _, g: (g.at[57, 31].multiply(2),))
    report = gd.check_grad(lambda w: jnp.sum(jnp.sin(identity(w))), np.ones((100, 50)))
    assert not report
    assert "params[57, 31]" in report.message


def test_complex_and_float32_losses():
    def loss(z):
        return jnp.abs(z - 2j) ** 2

    assert gd.check_grad(loss, 1 + 1j)
    assert gd.check_grad(loss, 1 + 1j, against=lambda z: 2 * (z - 2j).conj())
    assert gd.check_grad(lambda x: jnp.sum(jnp.sin(x.astype(jnp.float32))), [0.1, 0.7])


def test_against_must_match_the_parameters():
    with pytest.raises(ValueError, match=r"shape \(3,\) for params\['w'\]"):
        gd.check_grad(linear_loss, POINT, DATA, against=lambda p, X, y: {"w": X, "b": 0})
