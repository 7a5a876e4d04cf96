"""Bad arguments get a clear error before any work."""

import inspect
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import HELD_OUT, fit, parabola, sweep

import gdjax as gd


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rate": -0.1}, "learning_rate must be.*-0.1"),
        ({"learning_rate": math.nan}, "learning_rate must be.*nan"),
        ({"learning_rate": "fast"}, "'auto'"),
        ({"learning_rate": [0.1, 0.2]}, "gd.sweep"),
        ({"learning_rate": None}, "learning_rate is needed"),
        ({"optimizer": optax.adam(0.1)}, "ready optimizer.*takes no learning_rate"),
        ({"optimizer": "adam"}, "optax.adam"),
        ({"optimizer": lambda rate: None}, "must return an optax optimizer"),
        ({"batch_size": 0}, "batch_size must be.*0"),
        ({"batch_size": True}, "batch_size must be"),
        ({"data": None}, "batch_size=8 needs data"),
        ({"steps": 3, "epochs": 3}, "exactly one"),
        ({"epochs": None}, "exactly one"),
        ({"epochs": 2.5}, "whole number"),
        ({"seed": -1}, "seed must be"),
        ({"gtol": -1}, "gtol must be"),
        ({"shuffle": "no"}, "True or False"),
        ({"patience": 3}, "patience needs validation_data"),
        ({"patience": 0, "validation_data": HELD_OUT}, "patience must be"),
        ({"metrics": {"loss": abs}}, "other than 'loss'"),
        ({"metrics": [abs]}, "must be a dict"),
        ({"project": lambda p: p["w"]}, "project must return"),
        ({"learning_rate": lambda t: 1 if t < 9 else 0}, "schedule uses a Python `if`"),
        ({"callback": 3}, "callback must be a function"),
        ({"loss": 0.5}, "loss must be a function"),
        ({"params": "zeros"}, "nothing to train"),
        ({"devices": ["cpu"]}, "jax.devices"),
        ({"resume": {}}, "must be a Result"),
        ({"epochs": 10**10}, r"37\.3 GiB.*history.*8 GiB"),
        ({"epochs": 10**8, "trajectory": True}, "GiB.*trajectory.*8 GiB"),
        ({"epochs": 10**9}, "7,000,000,000 steps"),
    ],
)
def test_bad_options(options, message, compilations):
    with compilations() as seen, pytest.raises((TypeError, ValueError), match=message):
        fit(**options)
    assert not seen


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda x: x**2, r"scalar.*\(2,\).*jnp.mean"),
        (lambda x: None, "returned None"),
        (lambda x: (x.sum(), x), "tuple"),
        (lambda x: (x > 0).sum(), "int32"),
        (lambda x: (1j * x).sum(), "real"),
        (lambda x: np.sin(x).sum(), "NumPy.*jnp"),
        (lambda x: x[0] if x[0] > 0 else x[1], "`if`.*jnp.where"),
        (lambda x: math.exp(x[0]), "jnp.exp"),
        (lambda x: x[x > 0].sum(), "jnp.where"),
        (lambda x, y: 0.0, r"takes \(x, y\)"),
        (lambda x: jnp.log(x).sum(), "-inf at the start"),
        (jnp.linalg.norm, "gradient is not, in params"),
    ],
)
def test_bad_losses(loss, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gd.minimize(loss, [0, 0], learning_rate=0.1, steps=3)


def test_a_bad_start_names_the_leaf():
    with pytest.raises(ValueError, match=r"params\['b'\] is not"):
        fit(params={"w": np.zeros(3), "b": math.nan})
    with pytest.raises(ValueError, match=r"in params\['w'\]") as caught:
        sweep({"learning_rate": [0.1, 0.2]}, loss=lambda p, X, y: p["b"] + jnp.linalg.norm(p["w"]))
    assert "rate" not in str(caught.value)


@pytest.mark.parametrize(
    ("grid", "options", "message"),
    [
        ({}, {}, "empty.*learning_rate"),
        ([], {}, "empty"),
        ({"learning_rate": []}, {}, "empty"),
        ({"learning_rate": 0.1}, {}, "sequence"),
        ([0.1, 0.2], {}, "dict of sequences"),
        ({"learning_rat": [0.1]}, {}, "Did you mean 'learning_rate'.*momentum"),
        ({"epochs": [1, 2]}, {}, "cannot vary 'epochs'"),
        ({"learning_rate": [0.1, -1]}, {}, "learning_rate must be"),
        ({"learning_rate": [0.1]}, {"learning_rate": 0.1}, "twice"),
        ({"momentum": [0.1], "optimizer.momentum": [0.2]}, {}, "twice"),
        (
            {"eps": [0.1]},
            {"optimizer": optax.adam, "loss": lambda p, X, y, eps=0: 0},
            "optimizer.eps or loss.eps",
        ),
        (
            {"optimizer": [optax.sgd, optax.adam], "b1": [0.5]},
            {"learning_rate": 0.1},
            "sgd takes no b1",
        ),
        ({"learning_rate": range(2000), "seed": range(2000)}, {}, "4,000,000 runs.*1,000,000"),
    ],
)
def test_bad_grids(grid, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sweep(grid, **options)


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap])
def test_a_sweep_inside_a_transformation_points_to_minimize(transform):
    with pytest.raises(TypeError, match=r"gd\.sweep cannot .* gd\.minimize works"):
        transform(lambda _: sweep({"seed": [0]}, learning_rate=0.1).loss)(jnp.ones(2))


def test_whole_floats_and_array_scalars_are_numbers():
    assert (
        gd.minimize(parabola, 3, learning_rate=jnp.float32(0.1), epochs=1e3, seed=np.int8(1)).steps
        == 1000
    )


def test_both_verbs_declare_and_document_their_options_alike():
    one, many = (inspect.signature(verb).parameters for verb in (gd.minimize, gd.sweep))
    assert one.keys() ^ many.keys() == {"throw", "implicit", "callback", "resume", "grid", "prune"}
    assert all(one[name] == many[name] for name in one.keys() & many.keys())
    assert all(f"{name}: " in gd.minimize.__doc__ for name in one)
    assert all(f"{name}: " in gd.sweep.__doc__ for name in many)
