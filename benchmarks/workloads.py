"""The jobs that are timed. The losses are written here, as a user's would be."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax


@dataclasses.dataclass(frozen=True)
class Workload:
    """One job, in NumPy arrays. `kind` tells peers that cannot run a JAX loss which model it is."""

    kind: str
    loss: Callable[..., Any]
    params: Any
    data: tuple[np.ndarray, ...]
    optimizer: str
    epochs: int
    batch_size: int | None
    rate: Any  # a float, or an array for a sweep
    seeds: np.ndarray | None = None  # for a sweep over seeds
    starts: np.ndarray | None = None  # for a sweep over starts
    datasets: list[tuple[np.ndarray, ...]] | None = None  # for a sweep over data sets
    validation: tuple[np.ndarray, ...] | None = None
    patience: int | None = None
    gtol: float | None = None
    trajectory: bool = False

    @property
    def grid(self) -> dict[str, Any]:
        rates = self.rate if np.ndim(self.rate) else None
        axes = {
            "learning_rate": rates,
            "seed": self.seeds,
            "params": self.starts,
            "data": self.datasets,
        }
        return {name: values for name, values in axes.items() if values is not None}

    @property
    def is_plain(self) -> bool:
        """One run with nothing switched on, which every peer can express."""
        return not (self.grid or self.validation or self.gtol or self.trajectory)

    def final_loss(self, params: Any) -> float:
        """The loss on all the data; of a sweep, the lowest."""
        if not self.grid:
            return float(self.loss(params, *self.data))
        data = self.datasets[0] if self.datasets else self.data
        return float(jnp.nanmin(jax.lax.map(lambda p: self.loss(p, *data), params)))


def linear_loss(params, X, y):
    return jnp.mean((X @ params["w"] + params["b"] - y) ** 2) / 2


def logistic_loss(params, X, y):
    return optax.losses.sigmoid_binary_cross_entropy(X @ params["w"] + params["b"], y).mean()


def forward(layers, X):
    for layer in layers[:-1]:
        X = jax.nn.relu(X @ layer["w"] + layer["b"])
    return X @ layers[-1]["w"] + layers[-1]["b"]


def network_loss(layers, X, y):
    return jnp.mean((forward(layers, X)[:, 0] - y) ** 2)


def softmax_loss(layers, X, y):
    return optax.losses.softmax_cross_entropy_with_integer_labels(forward(layers, X), y).mean()


def rosenbrock_loss(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def decay_loss(p, t, y):
    return jnp.mean((p[0] * jnp.exp(-p[1] * t) + p[2] - y) ** 2)


def embedding_loss(params, users, items, ratings):
    return jnp.mean((jnp.sum(params["u"][users] * params["v"][items], axis=1) - ratings) ** 2)


def regression_data(rows, features, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, features), np.float32)
    w = rng.standard_normal(features, np.float32) / np.float32(features**0.5)
    return X, X @ w + np.float32(0.1) * rng.standard_normal(rows, np.float32)


def glorot_layers(sizes):
    rng = np.random.default_rng(0)
    return [
        {
            "w": (rng.uniform(-1, 1, (m, n)) * (6 / (m + n)) ** 0.5).astype(np.float32),
            "b": np.zeros(n, np.float32),
        }
        for m, n in itertools.pairwise(sizes)
    ]


def linear(rows, features, batch_size, epochs, rate=0.01, optimizer="sgd", **extras):
    params = {"w": np.zeros(features, np.float32), "b": np.zeros((), np.float32)}
    data = regression_data(rows, features)
    return Workload(
        "linear", linear_loss, params, data, optimizer, epochs, batch_size, rate, **extras
    )


def logistic(*arguments, **keywords):
    work = linear(*arguments, **keywords)
    X, y = work.data
    data = X, (y > 0).astype(np.float32)
    return dataclasses.replace(work, kind="logistic", loss=logistic_loss, data=data)


def validated(work, rows):
    data, validation = (tuple(x[part] for x in work.data) for part in (np.s_[rows:], np.s_[:rows]))
    return dataclasses.replace(work, data=data, validation=validation)


def housing(rate=1e-3, **extras):
    from mlxtend.data import boston_housing_data
    from sklearn.model_selection import train_test_split

    X, _, y, _ = train_test_split(*boston_housing_data(), test_size=0.3, random_state=123)
    data = ((X - X.mean(0)) / X.std(0)).astype(np.float32), y.astype(np.float32)
    layers = glorot_layers([13, 128, 64, 1])
    return Workload("network", network_loss, layers, data, "adam", 100, 32, rate, **extras)


def softmax(rows, sizes, batch_size, epochs, rate=1e-3):
    X, _ = regression_data(rows, sizes[0])
    data = X, X[:, : sizes[-1]].argmax(1).astype(np.int32)
    return Workload(
        "softmax", softmax_loss, glorot_layers(sizes), data, "adam", epochs, batch_size, rate
    )


def rosenbrock(dimensions, steps, **extras):
    start = np.zeros(dimensions, np.float32)
    return Workload("other", rosenbrock_loss, start, (), "adam", steps, None, 1e-3, **extras)


def curve_fit(starts, steps):
    rng = np.random.default_rng(0)
    t = np.linspace(0, 4, 50, dtype=np.float32)
    y = (2 * np.exp(-1.3 * t) + 0.5 + rng.normal(0, 0.05, 50)).astype(np.float32)
    grid = rng.uniform(0.1, 3, (starts, 3)).astype(np.float32) if starts > 1 else None
    start = np.ones(3, np.float32)
    return Workload("other", decay_loss, start, (t, y), "adam", steps, None, 0.01, starts=grid)


def embedding(rows, batch_size, epochs):
    rng = np.random.default_rng(0)
    u, v, u0, v0 = (rng.normal(0, 0.3, (n, 16)).astype(np.float32) for n in (600, 400, 600, 400))
    users, items = (rng.integers(n, size=rows, dtype=np.int32) for n in (600, 400))
    data = users, items, (u[users] * v[items]).sum(1)
    return Workload(
        "other", embedding_loss, {"u": u0, "v": v0}, data, "sgd", epochs, batch_size, 5.0
    )


def many_datasets(count, rows, features, steps):
    datasets = [regression_data(rows, features, seed) for seed in range(count)]
    return linear(rows, features, None, steps, 0.05, datasets=datasets)


# By name: the least warm ratio to the fastest peer, and the job.
CORE = {
    "SGD, linear, 200,000 x 20, 5 epochs": (1.8, lambda: linear(200_000, 20, 1, 5, 1e-3)),
    "batch 32, linear, 16,000 x 8, 20 epochs": (4, lambda: linear(16_000, 8, 32, 20)),
    "batch 256, Adam, linear, 512,000 x 100, 2 epochs": (
        2.5,
        lambda: linear(512_000, 100, 256, 2, 1e-3, "adam"),
    ),
    "housing network": (0.9, housing),
    "Rosenbrock, 1,000 dimensions, Adam, 20,000 steps": (1, lambda: rosenbrock(1000, 20_000)),
    "256 rates, batch 32, linear, 16,000 x 8, 20 epochs": (
        1.6,
        lambda: linear(16_000, 8, 32, 20, np.logspace(-4, 0, 256)),
    ),
    "32 rates, housing network": (1.3, lambda: housing(np.logspace(-4, -1, 32))),
}

WIDE = {
    "SGD, linear, 100,000 x 1": (2, lambda: linear(100_000, 1, 1, 5, 1e-3)),
    "SGD, linear, 100,000 x 100": (2, lambda: linear(100_000, 100, 1, 3, 1e-3)),
    "SGD, linear, 20,000 x 1,000": (2, lambda: linear(20_000, 1000, 1, 5, 1e-4)),
    "batch 8, linear, 50 x 3, 5,000 epochs": (5, lambda: linear(50, 3, 8, 5000)),
    "batch 64, logistic, 30,000 x 15": (5, lambda: logistic(30_000, 15, 64, 20, 0.1)),
    "batch 50, softmax, 10,000 x 30 x 5": (5, lambda: softmax(10_000, [30, 5], 50, 20, 0.01)),
    "batch 16, linear, validation and patience": (
        5,
        lambda: validated(linear(12_000, 12, 16, 30, 1e-4, patience=30), 2000),
    ),
    "batch 16, linear, gtol": (5, lambda: linear(10_000, 12, 16, 30, gtol=1e-9)),
    "batch 16, linear, trajectory": (5, lambda: linear(10_000, 12, 16, 30, trajectory=True)),
    "batch 1,024, linear, 5,000,000 x 10": (3.5, lambda: linear(5_000_000, 10, 1024, 2)),
    "batch 128, logistic, 100,000 x 1,000": (3, lambda: logistic(100_000, 1000, 128, 3, 0.1)),
    "full batch, linear, 20,000 x 50": (0.9, lambda: linear(20_000, 50, None, 300, 0.1)),
    "batch 128, embeddings, 100,000 rows": (0.9, lambda: embedding(100_000, 128, 5)),
    "batch 128, network 784-128-10": (1, lambda: softmax(20_000, [784, 128, 10], 128, 2)),
    "curve fit, 50 points, 100,000 steps": (1, lambda: curve_fit(1, 100_000)),
    "Rosenbrock, 2 dimensions, gtol": (1, lambda: rosenbrock(2, 500_000, gtol=1e-12)),
    "2 rates, linear, 40,000 x 25": (2, lambda: linear(40_000, 25, 20, 10, np.array([1e-3, 1e-2]))),
    "6 rates, batch 8, linear, 3,000 x 6": (
        2,
        lambda: linear(3000, 6, 8, 100, np.logspace(-4, -1, 6)),
    ),
    "50 rates, logistic, 8,000 x 40": (
        2,
        lambda: logistic(8000, 40, 64, 20, np.logspace(-3, 0, 50)),
    ),
    "32 rates, full batch, linear, 20,000 x 50": (
        2,
        lambda: linear(20_000, 50, None, 50, np.logspace(-3, -1, 32)),
    ),
    "16 rates, batch 256, linear, 5,000 x 1,000": (
        2,
        lambda: linear(5000, 1000, 256, 10, np.logspace(-4, -2, 16)),
    ),
    "5,000 rates, linear, 2,000 x 10": (
        2,
        lambda: linear(2000, 10, 32, 10, np.logspace(-4, -1, 5000)),
    ),
    "20 seeds, linear, 10,000 x 12": (2, lambda: linear(10_000, 12, 16, 10, seeds=np.arange(20))),
    "10,000 starts, curve fit": (1, lambda: curve_fit(10_000, 200)),
    "10,000 data sets, linear, 40 x 3": (1, lambda: many_datasets(10_000, 40, 3, 200)),
    "12 rates, network 20-40-5": (
        1.6,
        lambda: softmax(4000, [20, 40, 5], 50, 20, np.logspace(-4, -1, 12)),
    ),
}

SUITES = {"core": CORE, "wide": WIDE}
