"""Every optimizer in optax gives what a hand-written loop gives, or is refused with its reason."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib
from support import ROOT, assert_close, one_in, regression

import gdjax as gd

X, y = regression(24)
DATA = X, np.column_stack([y, -y])
START = {"w": np.linspace(0.1, 0.6, 6).reshape(3, 2), "b": np.array([0.2, -0.1])}
RATE, STEPS = 0.02, 12


def loss(params, X, y):
    return jnp.mean((X @ params["w"] + params["b"] - y) ** 2)


def takes_a_rate(function):
    return inspect.isfunction(function) and "learning_rate" in next(
        iter(inspect.signature(function).parameters), ""
    )


FOUND = {
    name: function
    for module in (optax, contrib)
    for name, function in vars(module).items()
    if takes_a_rate(function) and not name.startswith(("scale_by", "_"))
}
OPTIMIZERS = FOUND | {
    "noisy_sgd": functools.partial(optax.noisy_sgd, key=0),
    "galore": functools.partial(contrib.galore, rank=1),
    "line search": lambda rate: optax.chain(
        optax.sgd(rate), optax.scale_by_backtracking_linesearch(9)
    ),
    "reduce_on_plateau": lambda rate: optax.chain(
        optax.adam(rate), contrib.reduce_on_plateau(patience=1)
    ),
    "MultiSteps": lambda rate: optax.MultiSteps(optax.adam(rate), 3),
    "mechanize": lambda rate: contrib.mechanize(optax.adam(rate)),
    "sam": lambda rate: contrib.sam(optax.sgd(rate), optax.sgd(0.01)),
    "opaque sam": lambda rate: contrib.sam(optax.sgd(rate), optax.sgd(0.01), opaque_mode=True),
    "schedule_free": lambda rate: contrib.schedule_free(optax.sgd(rate), rate),
    "schedule_free in a chain": lambda rate: optax.chain(
        optax.clip(1), contrib.schedule_free_adamw(rate)
    ),
    "concrete peak": lambda peak: optax.adam(optax.warmup_cosine_decay_schedule(0, peak, 3, 20)),
    "inject_hyperparams": optax.inject_hyperparams(optax.adam),
    "monitor": lambda rate: optax.chain(optax.monitor({"norm": optax.tree.norm}), optax.adam(rate)),
    "sam in a partition": lambda rate: optax.partition(
        {0: contrib.sam(optax.sgd(rate), optax.sgd(0.01)), 1: optax.adam(rate)}, {"w": 0, "b": 1}
    ),
    "flatten": lambda rate: optax.flatten(optax.adam(rate)),
    "partition": lambda rate: optax.partition(
        {0: optax.adam(rate), 1: optax.set_to_zero()}, {"w": 0, "b": 1}
    ),
}
del OPTIMIZERS["dpsgd"]

EXTRAS = {
    "lbfgs": ("value", "grad", "value_fn"),
    "line search": ("value", "grad", "value_fn"),
    "sophia": ("obj_fn",),
    "opaque sam": ("grad_fn",),
    **dict.fromkeys(["polyak_sgd", "momo", "momo_adam", "reduce_on_plateau"], ("value",)),
}


def by_hand(name, optimizer):
    @jax.jit
    def step(params, state, X, y):
        objective = functools.partial(loss, X=X, y=y)
        value, grad = jax.value_and_grad(objective)(params)
        offered = {
            "value": value,
            "grad": grad,
            "value_fn": objective,
            "obj_fn": objective,
            "grad_fn": lambda p, _: jax.grad(objective)(p),
        }
        updates, state = optimizer.update(
            grad, state, params, **{k: offered[k] for k in EXTRAS.get(name, ())}
        )
        return optax.apply_updates(params, updates), state

    params, state = START, jax.jit(optimizer.init)(START)
    for number in range(STEPS):
        params, state = step(params, state, *(x[number % 3 * 8 :][:8] for x in DATA))
    if name.startswith("schedule_free"):
        return contrib.schedule_free_eval_params(state[1] if "chain" in name else state, params)
    return params


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*optimistic_adam:DeprecationWarning")
@pytest.mark.parametrize("name", one_in(3, OPTIMIZERS))
def test_matches_a_hand_written_loop(name, x64):
    make = OPTIMIZERS[name]
    run = gd.minimize(
        loss,
        START,
        DATA,
        optimizer=make,
        learning_rate=RATE,
        batch_size=8,
        steps=STEPS,
        shuffle=False,
    )
    expected = by_hand(name, make(RATE))
    assert_close(run.params, expected, 1e-5, 1e-8)
    assert run.loss == pytest.approx(float(loss(expected, *DATA)), rel=1e-5)


def test_the_table_finds_optax():
    assert {"sgd", "adafactor", "polyak_sgd", "muon", "schedule_free_adamw"} <= FOUND.keys()


def test_ready_lbfgs_solves_least_squares():
    run = gd.minimize(loss, START, DATA, optimizer=optax.lbfgs(), steps=100, gtol=1e-4)
    solution = np.linalg.lstsq(np.column_stack([X, np.ones(24)]), DATA[1])[0]
    assert run.status == "converged"
    assert_close(run.params, {"w": solution[:3], "b": solution[3]}, 1e-3)


@pytest.mark.parametrize("name", ["lbfgs", "schedule_free_adamw", "noisy_sgd", "concrete peak"])
@pytest.mark.slow
def test_sweeps_match_too(name, x64):
    options = {"optimizer": OPTIMIZERS[name], "batch_size": 8, "steps": STEPS, "shuffle": False}
    runs = gd.sweep(loss, START, DATA, grid={"learning_rate": [0.01, RATE, 0.03, 0.04]}, **options)
    assert_close(runs[1].params, by_hand(name, OPTIMIZERS[name](RATE)), 1e-5, 1e-8)


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        ("dpsgd", contrib.dpsgd(0.1, 1.0, 1.0, 0)),
        ("lookahead", optax.lookahead(optax.sgd(0.1), 5, 0.5)),
    ],
)
def test_refused_with_a_reason_that_the_docs_list(name, optimizer):
    with pytest.raises(ValueError, match=f"{name}.*not supported: "):
        gd.minimize(loss, START, DATA, optimizer=optimizer, steps=1)
    assert name in (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8")
