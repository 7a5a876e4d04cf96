import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import DATA, linear_loss, network_loss, regression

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


@pytest.mark.parametrize("features", [100, 1000])
@pytest.mark.parametrize("factor", [1, 1.03, -1, 0])
def test_a_small_entry_is_not_hidden_by_large_ones_in_its_array(features, factor):
    identity = jax.custom_vjp(lambda w: w)
    identity.defvjp(lambda w: (w, None), lambda _, g: (g.at[-1].multiply(factor),))
    X, y = regression(50, features)
    data = np.column_stack([1e5 * X, np.ones(50)]), y
    report = gd.check_grad(
        lambda w, X, y: jnp.mean((X @ identity(w) - y) ** 2), np.full(features + 1, 1e-5), data
    )
    assert bool(report) == (factor == 1)
    assert report or f"params[{features}]" in report.message


def test_complex_and_float32_losses():
    def loss(z):
        return jnp.abs(z - 2j) ** 2

    assert gd.check_grad(loss, 1 + 1j)
    assert gd.check_grad(loss, 1 + 1j, against=lambda z: 2 * (z - 2j).conj())
    assert gd.check_grad(lambda x: jnp.sum(jnp.sin(x.astype(jnp.float32))), [0.1, 0.7])


def test_against_must_match_the_parameters():
    with pytest.raises(ValueError, match=r"shape \(3,\) for params\['w'\]"):
        gd.check_grad(linear_loss, POINT, DATA, against=lambda p, X, y: {"w": X, "b": 0})


def in_float32(change=lambda g: g):
    def against(*arguments):
        params, X, y = jax.tree.map(lambda x: np.asarray(x, np.float32), arguments)
        errors = X @ params["w"] + params["b"] - y
        return change({"w": X.T @ errors / len(y), "b": errors.mean()})

    return against


@pytest.mark.parametrize("w", [0, 1e-5, 0.3, 1])
@pytest.mark.parametrize("slope", [0, 1])
def test_each_entry_is_judged_on_its_own_scale(w, slope):
    X = 1e5 + 100 * DATA[0][:, :1]
    point, data = {"w": np.array([float(w)]), "b": 3.0}, (X, slope * X[:, 0] + DATA[1])
    assert gd.check_grad(linear_loss, point, data, against=in_float32())
    flipped = in_float32(lambda g: g | {"b": -g["b"]})
    report = gd.check_grad(linear_loss, point, data, against=flipped)
    assert not report
    assert "params['b']" in report.message


def test_float32_passes_where_the_gradient_is_all_rounding():
    X, y = regression(5000)
    *w, b = np.linalg.lstsq(np.column_stack([X, np.ones(5000)]), y)[0]
    assert gd.check_grad(linear_loss, {"w": np.array(w), "b": b}, (X, y), against=in_float32())
    zero = {"w": np.zeros(3), "b": 0.0}
    assert gd.check_grad(linear_loss, zero, (X, np.sort(y - y.mean())), against=in_float32())


def peak(centre, width):
    return lambda x: jnp.exp(-(((x - centre) / width) ** 2))


def solved(iterate):
    """The cube root by an iteration that stops at 1e-7, with the exact derivative."""
    root = jax.custom_jvp(iterate)
    root.defjvps(lambda t, x, a: t / (3 * x**2))
    return lambda a: (root(a) - 3) ** 2 + a / 10


def by_bisection(a):
    def halve(ends):
        middle = ends.mean()
        return ends.at[(middle**3 > a).astype(int)].set(middle)

    return jax.lax.while_loop(lambda e: e[1] - e[0] > 1e-7, halve, jnp.array([0.0, 3.0])).mean()


def by_relaxation(a):
    return jax.lax.while_loop(lambda x: abs(x**3 - a) > 1e-7, lambda x: x - (x**3 - a) / 50, 1.0)


def pendulum(gravity):
    term = diffrax.ODETerm(lambda t, y, _: jnp.stack([y[1], -gravity * jnp.sin(y[0])]))
    controller = diffrax.PIDController(rtol=1e-7, atol=1e-7)
    start = jnp.array([1.0, 0.0])
    solution = diffrax.diffeqsolve(
        term, diffrax.Tsit5(), 0, 5, None, start, stepsize_controller=controller
    )
    return jnp.sum(solution.ys[0, 0] ** 2)


AWKWARD = {
    "narrow peak": (peak(4e-7, 1e-7), 4.5e-7),
    "narrow peak on a slope": (lambda x: peak(4e-7, 1e-7)(x) + 1e5 * x, 4.5e-7),
    "narrow peak near zero": (peak(1e-12, 1e-12), 0.0),
    "distant peak": (peak(656300, 1), 656300.5),
    "log": (jnp.log, 1e-12),
    "fast wave": (lambda x: jnp.sin(1e6 * x), 0.3),
    "bisection": (solved(by_bisection), 2.0),
    "relaxation": (solved(by_relaxation), 2.0),
    "adaptive steps": (pendulum, 9.8),
}


@pytest.mark.parametrize(("loss", "point"), AWKWARD.values(), ids=AWKWARD)
@pytest.mark.slow
def test_the_step_and_the_tolerance_suit_the_loss(loss, point):
    assert gd.check_grad(loss, point)
    steeper = jax.custom_jvp(lambda x: x)
    steeper.defjvps(lambda t, *_: 1.03 * t)
    report = gd.check_grad(lambda x: loss(steeper(x)), point)
    assert not report
    assert report.max_error == pytest.approx(0.03 / 1.03, rel=0.05)


def test_a_small_error_and_a_lost_gradient_still_fail():
    assert not gd.check_grad(spoiled(lambda g: g | {"b": 1.001 * g["b"]}), POINT, DATA)
    assert not gd.check_grad(lambda x: peak(4e-7, 1e-7)(jax.lax.stop_gradient(x)), 4.5e-7)


def test_an_entry_that_is_always_zero_may_hold_rounding():
    def loss(p, X):
        return -jax.nn.log_softmax(X * p["w"] + p["shift"])[:, 0].mean()

    def against(*arguments):
        return jax.grad(loss)(*jax.tree.map(jnp.float32, arguments))

    assert gd.check_grad(loss, {"w": POINT["w"], "shift": 0.3}, DATA[0], against=against)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_16_bits_excuse_only_rounding(dtype):
    def check(factor):
        return gd.check_grad(
            lambda p: (p**2).sum(), POINT["w"], against=lambda p: (factor * p).astype(dtype)
        )

    assert [bool(check(factor)) for factor in (2, -2, 3)] == [True, False, False]
    with pytest.raises(ValueError, match="too coarse"):
        gd.check_grad(lambda p: (p.astype(dtype) ** 2).sum(), POINT["w"])
