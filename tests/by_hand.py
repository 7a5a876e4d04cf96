"""A network with state, dropout and logs, and the loop that a user would write for any loss."""

import functools
import inspect
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
from support import assert_close, row_orders


def waves(rows, seed=0):
    X = np.random.default_rng(seed).normal(size=(rows, 3)).astype(np.float32)
    return X, np.sin(X[:, 0]) + X[:, 1] * X[:, 2]


DATA, HELD_OUT = waves(44), waves(16, seed=1)
START = {
    "hidden": np.cos(np.arange(12, dtype=np.float32)).reshape(3, 4),
    "out": np.linspace(-0.3, 0.4, 4, dtype=np.float32),
}
STATE = {"mean": np.zeros(4, np.float32), "calls": np.int32(0)}


def errors(params, X, y):
    return jnp.tanh(X @ params["hidden"]) @ params["out"] - y


def plain_loss(params, X, y):
    return jnp.mean(errors(params, X, y) ** 2)


def masked_loss(params, X, y, *, mask):
    return jnp.mean(errors(params, X, y) ** 2, where=mask)


def full_loss(params, X, y, *, state, training, step, key=None):
    hidden = X @ params["hidden"]
    centre = hidden.mean(axis=0) if training else state["mean"]
    hidden = jnp.tanh(hidden - centre)
    if training:
        hidden *= jax.random.bernoulli(key, 0.9, hidden.shape) / 0.9
    misses = hidden @ params["out"] - y
    penalty = 1e-3 * step * jnp.sum(params["out"] ** 2)
    state = {"mean": 0.8 * state["mean"] + 0.2 * centre, "calls": state["calls"] + 1}
    return jnp.mean(misses**2) + penalty, state, {"mae": jnp.abs(misses).mean()}


def cut(data, size, order=None):
    order = np.arange(len(data[0])) if order is None else order
    return [tuple(x[rows] for x in data) for rows in np.split(order, range(size, len(order), size))]


class Loader:
    """Like PyTorch's: it has a length, starts afresh for each pass, and gives lists."""

    def __init__(self, data=DATA, size=8):
        self.batches, self.given = cut(data, size), 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        for batch in self.batches:
            self.given += 1
            yield list(batch)


def evaluate(loss, params, state, batch, step, key=None):
    """Gives the loss, and then the state and the scores by name."""
    offered = {"state": state, "training": key is not None, "step": step, "key": key}
    offered["mask"] = np.ones(len(batch[0]), bool)
    wanted = {k: x for k, x in offered.items() if k in inspect.signature(loss).parameters}
    value, *rest = jax.tree.leaves([loss(params, *batch, **wanted)], lambda x: type(x) is dict)
    state = state if state is None else rest.pop(0)
    return value, (state, {"loss": value, **(rest[0] if rest else {})})


_score = jax.jit(evaluate, static_argnums=0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(loss, make_optimizer, rate, params, state, optimizer_state, batch, step, key):
    gradient, (state, scores) = jax.grad(evaluate, 1, has_aux=True)(
        loss, params, state, batch, step, key
    )
    updates, optimizer_state = make_optimizer(rate).update(gradient, optimizer_state, params)
    return optax.apply_updates(params, updates), state, optimizer_state, scores


def _mean(weighted):
    rows, scores = zip(*weighted, strict=True)
    return {name: np.average([x[name] for x in scores], weights=rows) for name in scores[0]}


def train(
    loss,
    params,
    data,
    *,
    learning_rate,
    steps,
    optimizer=optax.sgd,
    batch_size=None,
    state=None,
    optimizer_state=None,
    validation_data=None,
    record_every=None,
    patience=None,
    min_delta=0,
    seed=0,
):
    """What `minimize` promises. `data` is a tuple of dense arrays, or a `Loader`."""
    is_loader = isinstance(data, Loader)
    in_order = data.batches if is_loader else cut(data, batch_size or len(data[0]))
    per_epoch, size = len(in_order), len(in_order[0][0]) if is_loader or batch_size else 10**9
    if batch_size:
        orders = row_orders(len(data[0]), steps // per_epoch + 1, seed)
        batches = [batch for order in orders for batch in cut(data, size, order)]
    else:
        batches = in_order * steps

    def score(batches, now):
        return _mean((len(x[0]), _score(loss, *now[:2], x, now[2])[1][1]) for x in batches)

    def entry(scores, now):
        held_out = score(cut(validation_data, size), now) if validation_data else {}
        scores |= {f"validation_{name}": value for name, value in held_out.items()}
        return ({"step": now[2]} if record_every else {}) | scores

    optimizer_state = optimizer_state or optimizer(learning_rate).init(params)
    seen, recent = [(params, state, 0)], []
    history = [entry(score(in_order[:1] if is_loader else in_order, seen[0]), seen[0])]
    gain, status = 0, "completed"
    for step, batch in enumerate(batches[:steps]):
        key = jax.random.fold_in(jax.random.key(seed), step)
        params, state, optimizer_state, scores = _step(
            loss, optimizer, learning_rate, params, state, optimizer_state, batch, step, key
        )
        recent.append((len(batch[0]), scores))
        is_due = (step + 1) % (record_every or per_epoch) == 0
        if is_due or step + 1 == steps:
            seen.append(now := (params, state, step + 1))
            history.append(entry(_mean(recent) if size < 10**9 else score(in_order, now), now))
            recent = []
        if is_due and patience:
            if history[-1]["validation_loss"] < history[gain]["validation_loss"] - min_delta:
                gain = len(history) - 1
            if len(history) - 1 - gain >= patience:
                status = "early_stopped"
                break

    history = {name: np.array([x[name] for x in history]) for name in history[0]}
    chosen = history["validation_loss"].argmin() if patience else -1
    return types.SimpleNamespace(
        params=seen[chosen][0],
        state=seen[chosen][1],
        optimizer_state=optimizer_state,
        loss=history["loss"][-1] if is_loader else score(in_order, seen[chosen])["loss"],
        validation_loss=history["validation_loss"][chosen] if validation_data else None,
        history=history,
        steps=seen[-1][2],
        epochs=-(-seen[-1][2] // per_epoch),
        status=status,
    )


def assert_as_by_hand(run, expected, status=None):
    assert (run.status, run.steps, run.epochs) == (
        status or expected.status,
        expected.steps,
        expected.epochs,
    )
    assert list(run.history) == list(expected.history)
    for name in ("params", "state", "loss", "validation_loss", "history"):
        assert_close(getattr(run, name), getattr(expected, name), 1e-3, 2e-5)
    assert_close(*(jax.tree.leaves(x.optimizer_state) for x in (run, expected)), 1e-3, 2e-5)
