"""The calls whose checkpoints are kept in `saves/`, one archive for each stored format.

To add the archive of a new format, run `python tests/stored_calls.py tests/saves/format-N` with the
gdjax that writes it. Never write an archive again: it stands for what users have on disk.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gdjax as gd

STEPS = 24  # three epochs and part of a fourth

_angles = np.arange(70.0)[:, None] * [1.0, 2.3]
_X = np.sin(_angles).astype(np.float32)
_y = _X[:, 0] * _X[:, 1] + _X[:, 0]
DATA, HELD_OUT = (_X[:50], _y[:50]), (_X[50:], _y[50:])
START = {"hidden": np.cos(np.arange(8.0)).reshape(2, 4) / 2, "out": np.linspace(-0.3, 0.4, 4)}


def errors(params, X, y):
    return jnp.tanh(X @ params["hidden"]) @ params["out"] - y


def mean_square(params, X, y):
    return jnp.mean(errors(params, X, y) ** 2)


def loss(params, X, y, l2=0.0):
    return mean_square(params, X, y) + l2 * jnp.sum(params["out"] ** 2)


VALIDATED = {"validation_data": HELD_OUT, "validation_loss": mean_square, "patience": 2}
CALLS = {
    "run": {
        "optimizer": optax.contrib.schedule_free_adamw,
        "learning_rate": 0.05,
        "metrics": {"worst": lambda *problem: jnp.abs(errors(*problem)).max()},
        "trajectory": True,
        "shuffle": False,
        **VALIDATED,
    },
    "sweep": {
        "grid": {"learning_rate": [0.05, 0.6, 1e6], "batch_size": [8, None], "l2": [0.0, 1.0]},
        "gtol": 0.05,
        "shuffle": False,
        **VALIDATED,
    },
    "shuffled sweep": {"grid": {"learning_rate": [0.01, 0.1], "seed": [0, 1]}},
    "pruned sweep": {"grid": {"learning_rate": np.logspace(-4, -1, 9)}, "prune": True},
}


def stateful_loss(params, X, y, *, state, step):
    value = loss(params, X, y, 1e-3 * step)
    return value, {"mean": 0.9 * state["mean"] + 0.1 * value}, {"worst": errors(params, X, y).max()}


# Formats 1 and 2 have no such call.
NEWER_CALLS = {
    "stateful loader": {
        "loss": stateful_loss,
        "data": [(_X[first : first + 10], _y[first : first + 10]) for first in range(0, 50, 10)],
        "state": {"mean": 0.0},
        "batch_size": None,
        "learning_rate": 0.05,
        "validation_data": HELD_OUT,
        "record_every": 7,
        "patience": 3,
        "min_delta": 1e-3,
    },
}


def call(name, steps=STEPS, **changes):
    """Gives a list of results."""
    options = {"loss": loss, "params": START, "data": DATA, "batch_size": 8, "steps": steps}
    options |= (CALLS | NEWER_CALLS)[name] | changes
    if "grid" not in options:
        return [gd.minimize(**options)]
    options = {key: x for key, x in options.items() if key not in options["grid"]}
    return list(gd.sweep(**options))


def contents(runs):
    """All that a user can read from these results, by name."""
    fields = ("steps", "params", "state", "loss", "validation_loss", "history", "trajectory")
    tree = [{name: getattr(run, name) for name in fields} | {"status": run.status} for run in runs]
    return {jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name in CALLS | NEWER_CALLS:
            runs = call(name, checkpoint=Path(folder, name))
            np.savez(Path(folder, f"{name}.npz"), **contents(runs))
        for note in Path(folder).rglob("commit_success.txt"):
            note.write_text("")  # Orbax writes the folder's path there, and never reads it.
        shutil.make_archive(sys.argv[1], "zip", folder)
