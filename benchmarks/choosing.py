"""Pruning and "auto", against the full grid, a hand-written `vmap` and Optuna."""

import dataclasses
import functools
import time

import jax
import numpy as np
import optax
import optuna

import gdjax as gd
from benchmarks import jax_sides
from benchmarks.problems import HELD_OUT, RATES, TUNED_ON
from benchmarks.timing import milliseconds, print_table, warm
from benchmarks.workloads import Workload

SEEDS = range(5)
_OPTUNA_REPORTS = 10


def report(only: str) -> None:
    problems = {f"{name} (tuned on)": make for name, make in TUNED_ON.items()} | HELD_OUT
    times = "one run", "full sweep", "pruned", "auto", "hand-written vmap", "Optuna"
    header = ["problem", *(f"{name} ms" for name in times), "pruned loss", "auto loss"]
    rows = ([name, *_measure(make())] for name, make in problems.items() if only in name)
    print_table(header, rows)


def _measure(work: Workload) -> list[str]:
    problem = work.loss, work.params, work.data
    options = {
        "optimizer": getattr(optax, work.optimizer),
        "epochs": work.epochs,
        "batch_size": work.batch_size,
        "validation_data": work.validation,
        "progress": False,
    }
    full = functools.partial(gd.sweep, *problem, grid=work.grid, **options)
    pruned = functools.partial(full, prune=True)
    auto = functools.partial(gd.minimize, *problem, learning_rate="auto", **options)

    best = np.array([full(seed=seed).best.validation_loss for seed in SEEDS])
    losses = [
        [pruned(seed=seed).best.validation_loss for seed in SEEDS],
        [auto(seed=seed).validation_loss for seed in SEEDS],
    ]
    single = functools.partial(auto, learning_rate=auto().settings["learning_rate"])
    by_hand = [jax_sides.scan(work, gather_epoch=gather) for gather in (False, True)]
    *ours, first, second = warm(dict(enumerate([single, full, pruned, auto, *by_hand])), 3).values()
    search = _optuna(work)
    search(0, np.inf)  # compiles
    searches = [search(seed, 1.05 * score) for seed, score in zip(SEEDS, best, strict=True)]
    return [
        *map(milliseconds, [*ours, min(first, second), np.median(searches)]),
        *(f"{np.median(scores / best) - 1:+.1%}" for scores in losses),
    ]


def _optuna(work: Workload):
    """`search(seed, goal)` gives the seconds to a finished run that scores `goal` or better.

    It uses Optuna's default sampler and pruner, and gives up after as many trials as the grid has.
    """
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    optimizer = getattr(optax, work.optimizer)
    data, validation = jax.device_put((work.data, work.validation))
    quiet = dataclasses.replace(work, validation=None)

    @jax.jit
    def stretch(carry, rate, keys, data, validation):
        epoch = functools.partial(jax_sides.epoch, quiet, optimizer(rate), data, None, True)
        carry, _ = jax.lax.scan(epoch, carry, keys)
        return carry, work.loss(carry[0], *validation)

    def search(seed: int, goal: float) -> float:
        keys = jax.random.split(jax.random.key(seed), work.epochs).reshape(_OPTUNA_REPORTS, -1)
        keys, start = list(keys), (work.params, optimizer(1.0).init(work.params))

        def objective(trial):
            carry, rate = start, trial.suggest_float("rate", RATES[0], RATES[-1], log=True)
            for number, some_keys in enumerate(keys):
                carry, score = stretch(carry, rate, some_keys, data, validation)
                trial.report(float(score), number)
                if trial.should_prune() or not np.isfinite(score):
                    raise optuna.TrialPruned
            if score <= goal:
                trial.study.stop()
            return float(score)

        began = time.perf_counter()
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
        study.optimize(objective, n_trials=len(RATES))
        return time.perf_counter() - began

    return search
