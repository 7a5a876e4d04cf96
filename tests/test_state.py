"""Model state, logs, `training` and `step`: models of three libraries, and their own loops."""

import dataclasses
import functools
import pickle

import by_hand
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from by_hand import DATA, HELD_OUT, START, STATE, assert_as_by_hand, cut, errors, plain_loss
from flax import nnx
from support import assert_close, assert_same_run

import gdjax as gd

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:flax")

# Adam would magnify the rounding in the gradient of a bias that BatchNorm cancels.
momentum = functools.partial(optax.sgd, momentum=0.9)
IN_ORDER = {"optimizer": momentum, "batch_size": 11, "epochs": 3, "shuffle": False}
BATCHES = cut(DATA, 11) * 3
KEYS = [jax.random.fold_in(jax.random.key(0), step) for step in range(12)]


def fit(loss, params=START, **options):
    return gd.minimize(loss, params, DATA, **{"learning_rate": 0.05, "steps": 6} | options)


def test_flax_linen_equals_its_own_loop():
    class Network(nn.Module):
        @nn.compact
        def __call__(self, X, training):
            hidden = nn.BatchNorm(not training, momentum=0.8)(nn.Dense(5)(X))
            return nn.Dense(1)(nn.Dropout(0.2, deterministic=not training)(nn.tanh(hidden)))[:, 0]

    def loss(params, X, y, *, state, training, key=None):
        rngs = {"dropout": key} if training else None
        predicted, state = Network().apply(
            {"params": params, **state}, X, training, rngs=rngs, mutable=["batch_stats"]
        )
        return jnp.mean((predicted - y) ** 2), state

    @jax.jit
    def step(params, state, moments, batch, key):
        gradient, state = jax.grad(loss, has_aux=True)(
            params, *batch, state=state, training=True, key=key
        )
        updates, moments = momentum(0.05).update(gradient, moments)
        return optax.apply_updates(params, updates), state, moments

    state = jax.jit(Network().init, static_argnums=2)(jax.random.key(1), DATA[0], False)
    params = state.pop("params")
    run = gd.minimize(loss, params, DATA, state=state, learning_rate=0.05, **IN_ORDER)
    moments = momentum(0.05).init(params)
    for batch, key in zip(BATCHES, KEYS, strict=True):
        params, state, moments = step(params, state, moments, batch, key)
    assert_close((run.params, run.state, run.optimizer_state), (params, state, moments), atol=1e-5)
    scored = jax.jit(functools.partial(loss, training=False))(params, *DATA, state=state)
    assert run.loss == pytest.approx(float(scored[0]), rel=1e-4)


def test_equinox_equals_its_own_loop():
    class Network(eqx.Module):
        layers: list

        def __init__(self, key):
            first, last = eqx.nn.Linear(3, 5, key=key), eqx.nn.Linear(5, "scalar", key=key)
            norm = eqx.nn.BatchNorm(5, "rows", momentum=0.8, mode="batch")
            self.layers = [first, norm, eqx.nn.Dropout(0.2), last]

        def __call__(self, x, state, key):
            first, norm, dropout, last = self.layers
            hidden, state = norm(first(x), state)
            return last(dropout(jnp.tanh(hidden), key=key)), state

    def loss(model, X, y, *, state, training, key):
        model = jax.vmap(
            eqx.nn.inference_mode(model, not training), (0, None, 0), (0, None), "rows"
        )
        predicted, state = model(X, state, jax.random.split(key, len(X)))
        return jnp.mean((predicted - y) ** 2), state

    @eqx.filter_jit
    def step(model, state, moments, batch, key):
        gradient, state = eqx.filter_grad(loss, has_aux=True)(
            model, *batch, state=state, training=True, key=key
        )
        updates, moments = momentum(0.05).update(gradient, moments)
        return eqx.apply_updates(model, updates), state, moments

    model, state = eqx.nn.make_with_state(Network)(jax.random.key(1))
    scores = {"validation_data": HELD_OUT, "validation_loss": loss}
    run = gd.minimize(loss, model, DATA, state=state, learning_rate=0.05, **IN_ORDER, **scores)
    moments = momentum(0.05).init(eqx.filter(model, eqx.is_inexact_array))
    for batch, key in zip(BATCHES, KEYS, strict=True):
        model, state, moments = step(model, state, moments, batch, key)
    assert_close(*eqx.filter([(run.params, run.state), (model, state)], eqx.is_array), atol=1e-5)


class Module(nnx.Module):
    """It holds one layer and one stream of keys twice, and arrays that NNX does not train."""

    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.first, self.last = nnx.Linear(3, 4, rngs=rngs), nnx.Linear(4, 1, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.8, rngs=rngs)
        self.middle = self.again = nnx.Linear(4, 4, rngs=rngs)
        self.dropout, self.more_dropout = nnx.Dropout(0.2, rngs=rngs), nnx.Dropout(0.2)
        self.more_dropout.rngs = self.dropout.rngs
        self.shift, self.scale = nnx.Variable(rngs.normal(4)), jnp.full(4, 0.5 + seed % 2)

    def __call__(self, X):
        hidden = self.dropout(jnp.tanh(self.norm(self.first(X)) + self.shift))
        hidden = self.more_dropout(self.again(jnp.tanh(self.middle(hidden))))
        return self.last(hidden * self.scale)[:, 0]


def module_loss(model, X, y, training=True):
    model.train() if training else model.eval()
    return jnp.mean((model(X) - y) ** 2)


@nnx.jit
def module_step(model, optimizer, batch):
    optimizer.update(model, nnx.grad(module_loss)(model, *batch))


def trained_by_nnx(model):
    optimizer = nnx.Optimizer(model, momentum(0.05), wrt=nnx.Param)
    for batch in BATCHES:
        module_step(model, optimizer, batch)
    return model


def numbers_in(model):
    leaves = jax.tree.leaves(model)
    return [jax.random.key_data(x) if "key" in x.dtype.name else x for x in leaves]


def test_a_flax_nnx_module_equals_its_own_loop(tmp_path):
    given = Module(0)
    run = gd.minimize(module_loss, given, DATA, learning_rate=0.05, checkpoint=tmp_path, **IN_ORDER)
    expected = trained_by_nnx(Module(0))
    assert_close(numbers_in(given), numbers_in(Module(0)))
    assert run.params.middle.kernel is run.params.again.kernel
    for model in run.params, gd.load(tmp_path, Module(8)).params:
        assert_close(numbers_in(model), numbers_in(expected), atol=1e-5)
    assert run.loss == pytest.approx(float(module_loss(expected, *DATA, False)), rel=1e-4)
    assert (run.state, gd.summary(given).total) == (None, 16 + 5 + 8 + 20)


@pytest.mark.slow
def test_a_sweep_gives_each_nnx_module_its_own_state():
    grid = {"params": [Module(seed) for seed in range(3)]}
    runs = gd.sweep(module_loss, None, DATA, grid=grid, learning_rate=0.05, **IN_ORDER)
    for seed, run in enumerate(runs):
        expected = trained_by_nnx(Module(seed))
        assert_close(numbers_in(run.params), numbers_in(expected), atol=1e-5)
        assert_close(runs.params.scale[seed], expected.scale)
        assert_close(runs.params.norm.mean[seed], expected.norm.mean[...], atol=1e-5)


@pytest.mark.slow
def test_nnx_masks_projections_and_rewritten_weights_act_as_in_its_own_loop():
    def build():
        rngs = nnx.Rngs(0)
        layers = (
            nnx.Linear(3, 4, rngs=rngs),
            nnx.BatchNorm(4, rngs=rngs),
            nnx.Dropout(0.1, rngs=rngs),
        )
        return nnx.Sequential(*layers, nnx.WeightNorm(nnx.Linear(4, 1, rngs=rngs), rngs=rngs))

    def loss(model, X, y):
        return jnp.mean((model(X)[:, 0] - y) ** 2)

    def is_kernel(params):
        return jax.tree.map_with_path(
            lambda path, _: "['kernel']" in jax.tree_util.keystr(path), params
        )

    @nnx.jit
    def step(model, optimizer, batch):
        optimizer.update(model, nnx.grad(loss)(model, *batch))
        nnx.update(model, project(nnx.state(model, nnx.Param)))

    decaying = optax.chain(optax.add_decayed_weights(0.5, is_kernel), momentum(0.05))
    project = optax.projections.projection_l2_ball
    run = gd.minimize(loss, build(), DATA, project=project, **IN_ORDER | {"optimizer": decaying})
    optimizer = nnx.Optimizer(model := build(), decaying, wrt=nnx.Param)
    nnx.update(model, project(nnx.state(model, nnx.Param)))
    for batch in BATCHES:
        step(model, optimizer, batch)
    assert_close(numbers_in(run.params), numbers_in(model), atol=1e-5)
    assert_close(run.optimizer_state, nnx.as_pure(optimizer.opt_state), atol=1e-5)


def test_a_field_with_a_gradient_is_state_only_if_the_data_change_it():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Model:
        weight: jax.Array
        scale: jax.Array
        centre: jax.Array

    def centring(model, X, y):
        model.centre = (model.centre + y.mean()) / 2
        return jnp.mean((X @ model.weight * model.scale + model.centre - y) ** 2)

    def clipping(model, X, y):
        model.weight = jnp.clip(model.weight, -5, 5)
        return centring(model, X, y)

    model = Model(jnp.zeros(3), jnp.ones(()), jnp.zeros(()))
    assert fit(centring, model).params.centre == pytest.approx(DATA[1].mean() * (1 - 0.5**6))
    with pytest.raises(ValueError, match=r"changes params\.weight in place"):
        fit(clipping, model)


def test_what_a_loss_changes_in_place_is_carried_but_a_renamed_weight_trains():
    def loss(params, X, y):
        params["calls"] += 1
        params["seen"] = params["seen"] + y.sum()
        params["out"] = jnp.exp(params["out"])
        return plain_loss(params, X, y)

    run = fit(loss, START | {"calls": np.int32(0), "seen": 0.0}, optimizer=optax.adamw)
    assert (run.params["calls"], run.params["seen"]) == pytest.approx((6, 6 * DATA[1].sum()))
    renamed = by_hand.train(
        lambda p, X, y: plain_loss(p | {"out": jnp.exp(p["out"])}, X, y),
        START,
        DATA,
        optimizer=optax.adamw,
        learning_rate=0.05,
        steps=6,
    )
    assert_close({name: run.params[name] for name in START}, renamed.params)


def counting(params, X, y, *, state):
    return plain_loss(params, X, y), state + 1


def test_batch_descent_with_state_and_logs_equals_a_hand_written_loop():
    options = {"state": STATE, "validation_data": HELD_OUT, "learning_rate": 0.05, "steps": 6}
    run = fit(by_hand.full_loss, **options)
    assert_as_by_hand(run, by_hand.train(by_hand.full_loss, START, DATA, **options))
    assert_same_run(pickle.loads(pickle.dumps(run)), run)


def test_state_advances_once_for_each_update_even_in_a_line_search():
    run = fit(counting, state=0, optimizer=optax.lbfgs(), learning_rate=None, gtol=1e-9)
    assert run.state == run.steps == 6


def test_state_belongs_to_the_last_finite_parameters():
    def loss(x, *, state):
        return x**2, state + 1

    run = gd.minimize(loss, 1.0, state=0, learning_rate=1e3, steps=100, throw=False)
    assert run.status == "diverged"
    assert 0 < run.state == run.steps < 100


@pytest.mark.parametrize("hides_nan", [False, True])
def test_a_skipped_batch_does_not_spoil_the_state(hides_nan):
    def loss(params, X, y, *, state):
        squares = errors(params, X, y) ** 2  # Masked this late, NaN still reaches the gradient.
        return jnp.mean(squares, where=~(jnp.isnan(y) & hides_nan)), state + y.sum()

    y = np.where(np.arange(44) == 3, np.nan, DATA[1])
    careful = optax.apply_if_finite(optax.sgd(0.05), 9)
    run = gd.minimize(loss, START, (DATA[0], y), state=0.0, **IN_ORDER | {"optimizer": careful})
    assert run.state == pytest.approx(3 * y[11:].sum(), rel=1e-5)


def test_state_may_hold_keys_and_text_and_start_from_a_plain_zero():
    def loss(params, X, y, *, state):
        key = jax.random.split(state["key"])[0]
        return plain_loss(params, X, y), state | {"key": key, "sum": state["sum"] + X[0]}

    run = fit(loss, state={"key": (key := jax.random.key(3)), "sum": 0, "name": "text"})
    for _ in range(6):
        key = jax.random.split(key)[0]
    assert (run.state["key"] == key, run.state["name"]) == (True, "text")
    assert_close(run.state["sum"], 6 * DATA[0][0])


def test_each_score_gets_what_it_names():
    def names_all(params, X, y, *, state, training, step, mask):
        return 1000.0 * state + 10 * step + training + mask.all() / 2, state + 100

    def with_logs(params, X, y):
        return plain_loss(params, X, y), {"rows": len(y)}

    scores = {"metrics": {"all": names_all}, "validation_loss": with_logs}
    history = fit(counting, state=0, validation_data=HELD_OUT, **scores).history
    assert list(history["all"]) == [1010 * step + 0.5 for step in range(7)]
    assert list(history["validation_rows"]) == [16] * 7


def test_names_that_the_user_fills_are_left_alone():
    def loss(params, X, mask, step=2.0, *, training, key, state=3.0):
        return plain_loss(params, X, mask), {"sum": step + state + training + key}

    run = fit(functools.partial(loss, training=10.0, key=100.0))
    assert list(run.history["sum"]) == [115] * 7


def test_a_log_may_exist_only_in_steps_or_only_in_scores():
    def loss(params, X, y, training):
        value = plain_loss(params, X, y)
        return value, {"loss": value, "step's" if training else "score's": 1}

    history = fit(loss, batch_size=11, steps=4, validation_data=HELD_OUT).history
    np.testing.assert_equal(history["step's"], [np.nan, 1])
    np.testing.assert_equal(history["score's"], [1, np.nan])
    np.testing.assert_equal(history["validation_score's"], [1, 1])


def annealed(weight):
    def loss(params, X, y, *, step):
        return plain_loss(params, X, y) + weight(step) * (1 + 0 * params["out"].sum())

    return loss


@pytest.mark.parametrize("batch_size", [None, 11])
def test_a_loss_that_rises_by_annealing_has_not_diverged(batch_size):
    run = fit(annealed(lambda step: jnp.exp(0.3 * step)), steps=100, batch_size=batch_size)
    assert run.message == f"Completed 100 steps with a loss of {run.loss:.6g}."
    assert run.loss == pytest.approx(np.exp(30), rel=1e-4)


def test_annealing_that_makes_the_rate_unstable_has_diverged():
    def loss(x, *, step):
        return (1 + step / 10) * x**2

    assert gd.minimize(loss, 1.0, learning_rate=0.33, steps=50, throw=False).status == "diverged"


def test_the_gradient_of_a_loss_with_state_and_logs_can_be_checked():
    assert gd.check_grad(functools.partial(by_hand.full_loss, state=STATE), START, DATA)


@pytest.mark.parametrize(
    ("returns", "options", "message"),
    [
        (lambda v, s: v, {"state": STATE}, r"must return \(value, state\)"),
        (lambda v, s: (v, {"a": v}, s), {"state": STATE}, "state with the structure"),
        (lambda v, s: (v, s[:2]), {"state": np.ones(3)}, r"state from \(3,\) to \(2,\)"),
        (lambda v, s: (v, s), {"state": np.int64(2**40)}, "State must fit in int32"),
        (lambda v, s: (v, "late"), {"state": "early"}, "turns 'early' into 'late'"),
        (lambda v, s: (v, s, [v]), {"state": 0}, "must be a dict of scalars"),
        (lambda v, s: (v, {"a": {"b": v}}), {}, "give its start as state="),
        (lambda v, s: (v, v), {}, r"or \(value, logs\)"),
        (lambda v, s: (v, {"errors": jnp.ones(3)}), {}, r"log 'errors'.* shape \(3,\)"),
        (lambda v, s: (v, {"loss": v + 1}), {}, "two columns named 'loss'"),
        (lambda v, s: (v, {"a": v}), {"metrics": {"a": plain_loss}}, "two columns named 'a'"),
    ],
)
def test_a_wrong_return_is_named(returns, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(lambda p, X, y, state=None: returns(jnp.mean(errors(p, X, y)), state), **options)


def test_state_without_a_parameter_for_it_is_refused():
    with pytest.raises(TypeError, match="must take a parameter named state"):
        fit(plain_loss, state=STATE)
