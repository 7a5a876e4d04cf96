"""Sides that do not run a JAX loss, so only do the models that they know."""

import importlib.util
import os
import warnings

import jax
import numpy as np

from benchmarks.jax_sides import batches
from benchmarks.workloads import Workload


def _layers(work: Workload) -> list[np.ndarray]:
    """The start as a new flat list: weights, bias, weights, bias."""
    layers = work.params if isinstance(work.params, list) else [work.params]
    pairs = ((x["w"].reshape(len(x["w"]), -1), x["b"].reshape(-1)) for x in layers)
    return [array.copy() for pair in pairs for array in pair]


def _params(work: Workload, arrays):
    layers = [{"w": w, "b": b} for w, b in zip(arrays[::2], arrays[1::2], strict=True)]
    fitted = layers if isinstance(work.params, list) else layers[0]
    return jax.tree.map(
        lambda new, old: np.reshape(new, old.shape).astype(old.dtype), fitted, work.params
    )


def _fitted_layers(work: Workload, model):
    pairs = zip(model.coefs_, model.intercepts_, strict=True)
    return _params(work, [array for pair in pairs for array in pair])


def _is_known(work: Workload) -> bool:
    return work.kind in ("linear", "network") and work.is_plain


def _classifies(work: Workload) -> bool:
    return work.kind in ("logistic", "softmax") and work.is_plain


def _error_weight(work: Workload) -> float:
    return 1.0 if work.kind == "network" else 0.5


def numpy(work: Workload):
    if not _is_known(work):
        return None

    def fit():
        arrays = _layers(work)
        means, squares = ([np.zeros_like(x) for x in arrays] for _ in range(2))
        for step, (X, y) in enumerate(batches(work), 1):
            inputs = [X]
            for w, b in zip(arrays[:-2:2], arrays[1:-2:2], strict=True):
                inputs.append(np.maximum(inputs[-1] @ w + b, 0))
            delta = (inputs[-1] @ arrays[-2] + arrays[-1] - y[:, None]) * (
                2 * _error_weight(work) / len(y)
            )
            gradients = []
            for layer in reversed(range(len(inputs))):
                gradients[:0] = inputs[layer].T @ delta, delta.sum(0)
                if layer:
                    delta = delta @ arrays[2 * layer].T * (inputs[layer] > 0)
            for x, g, m, v in zip(arrays, gradients, means, squares, strict=True):
                if work.optimizer == "adam":
                    m += 0.1 * (g - m)
                    v += 0.001 * (g * g - v)
                    g = m / (1 - 0.9**step) / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)
                x -= work.rate * g
        return _params(work, arrays)

    return fit


def scikit_learn(work: Workload):
    if not (_is_known(work) or _classifies(work)):
        return None
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import SGDRegressor
    from sklearn.neural_network import MLPClassifier, MLPRegressor

    warnings.simplefilter("ignore", ConvergenceWarning)
    shared = {"max_iter": work.epochs, "random_state": 0, "alpha": 0}

    def by_rows():
        model = SGDRegressor(
            penalty=None, learning_rate="constant", eta0=work.rate, tol=None, **shared
        )
        model.fit(*work.data)
        return _params(work, [model.coef_, model.intercept_])

    def by_batches():
        model = (MLPClassifier if _classifies(work) else MLPRegressor)(
            hidden_layer_sizes=[len(bias) for bias in _layers(work)[1:-2:2]],
            solver=work.optimizer,
            momentum=0,
            batch_size=work.batch_size or len(work.data[0]),
            shuffle=work.batch_size is not None,
            learning_rate_init=work.rate,
            n_iter_no_change=work.epochs,
            **shared,
        ).fit(*work.data)
        return _fitted_layers(work, model)

    return by_rows if work.batch_size == 1 else by_batches


def estimator(work: Workload):
    if not (_is_known(work) or _classifies(work)):
        return None
    from gdjax.sklearn import GDClassifier, GDRegressor

    model = (GDClassifier if _classifies(work) else GDRegressor)(
        [len(bias) for bias in _layers(work)[1:-2:2]],
        optimizer=work.optimizer,
        learning_rate=work.rate,
        batch_size=work.batch_size,
        epochs=work.epochs,
        alpha=0,
        random_state=0,
    )
    return lambda: _fitted_layers(work, model.fit(*work.data))


def keras(work: Workload):
    if not _is_known(work):
        return None
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    start = _layers(work)
    dense = [keras.layers.Dense(len(bias), "relu") for bias in start[1:-2:2]]
    model = keras.Sequential([keras.Input(start[0].shape[:1]), *dense, keras.layers.Dense(1)])
    size = work.batch_size or len(work.data[0])
    model.compile(
        {"sgd": keras.optimizers.SGD, "adam": keras.optimizers.Adam}[work.optimizer](work.rate),
        "mse",
        loss_weights=_error_weight(work),
        steps_per_execution=min(256, -(-len(work.data[0]) // size)),
    )
    model.optimizer.build(model.trainable_variables)
    fresh = [variable.numpy() for variable in model.optimizer.variables]

    def fit():
        # Resetting the model keeps its compiled step.
        model.set_weights(start)
        model.optimizer.set_weights(fresh)
        model.fit(*work.data, batch_size=size, epochs=work.epochs, verbose=0)
        return _params(work, model.get_weights())

    return fit


def pytorch(work: Workload):
    if not _is_known(work) or importlib.util.find_spec("torch") is None:
        return None
    import torch

    torch.set_num_threads(1)  # Faster than several at these sizes.

    def fit():
        arrays = [torch.tensor(x, requires_grad=True) for x in _layers(work)]
        make = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[work.optimizer]
        optimizer = make(arrays, work.rate, fused=True)
        for batch in batches(work):
            X, y = map(torch.from_numpy, batch)
            for w, b in zip(arrays[:-2:2], arrays[1:-2:2], strict=True):
                X = torch.addmm(b, X, w).relu()
            output = torch.addmm(arrays[-1], X, arrays[-2])[:, 0]
            optimizer.zero_grad()
            (torch.nn.functional.mse_loss(output, y) * _error_weight(work)).backward()
            optimizer.step()
        return _params(work, [x.detach().numpy() for x in arrays])

    return fit
