"""scikit-learn estimators over `minimize`. They need the `sklearn` extra."""

import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from gdjax import models
from gdjax._minimize import minimize
from gdjax._problem.arguments import flag, non_negative, whole_number
from gdjax._types import Function, LearningRate

__all__ = ["GDClassifier", "GDRegressor"]

_FLOATS = [np.float64, np.float32]


class _Estimator(BaseEstimator):
    def __init__(
        self,
        hidden_layer_sizes: int | Sequence[int] = (),
        *,
        optimizer: str | Function = "adam",
        learning_rate: LearningRate = "auto",
        batch_size: int | str | None = "auto",
        epochs: int | str = "auto",
        alpha: float | None = None,
        early_stopping: bool = False,
        random_state: Any = None,
    ) -> None:
        """Store the settings; `fit` checks them.

        Args:
            hidden_layer_sizes: The widths of ReLU layers. Without any, the model is linear.
            optimizer: The name of an optax optimizer, or a function such as `optax.adam`.
            learning_rate: A number, an optax schedule, or "auto", which trains on standardised
                features, searches for a rate, and lets it fall to zero along a cosine.
            batch_size: Rows in a step. None is all; "auto" is 1,024, or 200 for a network.
            epochs: Passes over the data. "auto" is 20, or as many as make 2,000 steps.
            alpha: Adds alpha / 2 times the squared weights to the mean loss. None is 0 for the
                regressor and 1 / rows for the classifier, as in scikit-learn's linear models.
            early_stopping: Whether to hold out a tenth of the rows, stop after 10 epochs without
                a better loss on them, and keep the best weights.
            random_state: Decides the start, the row orders and the rows held out.
        """
        self.hidden_layer_sizes = hidden_layer_sizes
        self.optimizer = optimizer
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.epochs = epochs
        self.alpha = alpha
        self.early_stopping = early_stopping
        self.random_state = random_state

    def _train(self, X: Any, y: Any, outputs: int, error: Function, default_alpha: float) -> None:
        """`error(outputs, y)` is a batch's mean loss."""
        seed = check_random_state(self.random_state).randint(2**31)
        hidden = np.atleast_1d(self.hidden_layer_sizes).tolist()
        alpha = default_alpha if self.alpha is None else non_negative("alpha", self.alpha)
        centre, scale = np.zeros(X.shape[1]), np.ones(X.shape[1])
        if self.learning_rate == "auto":
            # No one rate suits columns of different sizes. The first layer takes the scale back.
            scaler = StandardScaler().fit(X)
            centre, scale = scaler.mean_, np.hypot(scaler.scale_, math.sqrt(alpha))
            X = (X - centre) / scale
        # Arrays, so that other values compile nothing.
        penalties = [alpha / 2 / scale[:, None] ** 2, *[np.array([[alpha / 2]])] * len(hidden)]

        def plain_loss(layers: Any, X: jax.Array, y: jax.Array) -> jax.Array:
            return error(models.mlp(layers, X), y)

        def penalised_loss(layers: Any, X: jax.Array, y: jax.Array) -> jax.Array:
            pairs = zip(layers, penalties, strict=True)
            return plain_loss(layers, X, y) + sum(jnp.sum(x["w"] ** 2 * p) for x, p in pairs)

        stopping: dict[str, Any] = {}
        if flag("early_stopping", self.early_stopping):
            X, X_held, y, y_held = train_test_split(X, y, test_size=0.1, random_state=seed)
            stopping = {
                "validation_data": (X_held, y_held),
                "validation_loss": plain_loss,
                "patience": 10,
            }
        start: Any = [{"w": np.zeros((X.shape[1], outputs)), "b": np.zeros(outputs)}]
        if hidden:
            start = models.init_mlp(jax.random.key(seed), [X.shape[1], *hidden, outputs])
        batch_size: Any = (
            (200 if hidden else 1024) if self.batch_size == "auto" else self.batch_size
        )
        batches = (
            1
            if batch_size is None
            else math.ceil(len(X) / whole_number("batch_size", batch_size, 1))
        )
        epochs: Any = max(20, math.ceil(2000 / batches)) if self.epochs == "auto" else self.epochs
        result = minimize(
            penalised_loss if alpha else plain_loss,
            start,
            (X, y),
            optimizer=self._optimizer(whole_number("epochs", epochs, 1) * batches),
            learning_rate=self.learning_rate,
            batch_size=batch_size,
            epochs=epochs,
            seed=seed,
            progress=False,
            **stopping,
        )
        self.coefs_ = [np.array(layer["w"], float) for layer in result.params]
        self.intercepts_ = [np.array(layer["b"], float) for layer in result.params]
        self.coefs_[0] /= scale[:, None]
        self.intercepts_[0] -= centre @ self.coefs_[0]
        self.loss_curve_ = result.history["loss"][1:].astype(float)
        self.learning_rate_, self.n_iter_ = result.settings["learning_rate"], result.epochs

    def _optimizer(self, steps: int) -> Function:
        make: Any = self.optimizer
        if isinstance(make, str) and not callable(make := getattr(optax, make, None)):
            raise ValueError(
                "optimizer must name an optax optimizer, such as 'adam' or 'sgd', but got "
                f"{self.optimizer!r}."
            )
        if self.learning_rate != "auto" or not callable(make):
            return make
        decay = optax.scale_by_schedule(optax.cosine_decay_schedule(1, steps))
        return lambda rate: optax.chain(make(rate), decay)

    def _outputs(self, X: Any) -> np.ndarray:
        # In NumPy, so that a new number of rows compiles nothing.
        check_is_fitted(self)
        X = validate_data(self, X, dtype=_FLOATS, reset=False)
        for w, b in zip(self.coefs_[:-1], self.intercepts_[:-1], strict=True):
            X = np.maximum(X @ w + b, 0)
        return X @ self.coefs_[-1] + self.intercepts_[-1]

    def _linear_layer(self) -> tuple[np.ndarray, np.ndarray]:
        check_is_fitted(self)
        if len(self.coefs_) > 1:
            raise AttributeError("A network has coefs_ and intercepts_, with one entry a layer.")
        return self.coefs_[0].T, self.intercepts_[0]


class GDRegressor(MultiOutputMixin, RegressorMixin, _Estimator):
    """Least squares by gradient descent: linear, or a ReLU network.

    >>> model = GDRegressor().fit([[-1], [0], [1]], [1000, 3000, 5000])
    >>> print(model.coef_.round(), round(model.intercept_))
    [2000.] 3000
    """

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, dtype=_FLOATS, multi_output=True, y_numeric=True)
        y = np.asarray(y, float)
        self._flat_target = y.ndim == 1
        y = y.reshape(len(y), -1)
        # Training sees a standardised target, and the last layer takes the scale back.
        centre, scale = y.mean(axis=0), np.where(np.ptp(y, axis=0) > 0, y.std(axis=0), 1)
        standard = (y - centre) / scale
        self._train(X, standard[:, 0] if len(scale) == 1 else standard, len(scale), _squares, 0.0)
        self.coefs_[-1] *= scale
        self.intercepts_[-1] = self.intercepts_[-1] * scale + centre
        self.loss_curve_ *= np.mean(scale**2)
        return self

    def predict(self, X: Any) -> np.ndarray:
        outputs = self._outputs(X)
        return outputs[:, 0] if self._flat_target else outputs

    @property
    def coef_(self) -> np.ndarray:
        weights, _ = self._linear_layer()
        return weights[0] if self._flat_target else weights

    @property
    def intercept_(self) -> Any:
        _, biases = self._linear_layer()
        return biases[0] if self._flat_target else biases


class GDClassifier(ClassifierMixin, _Estimator):
    """Logistic regression by gradient descent, or a ReLU network.

    >>> model = GDClassifier().fit([[-2], [-1], [1], [2]], ["no", "no", "yes", "yes"])
    >>> print(model.predict([[-3], [3]]))
    ['no' 'yes']
    """

    def fit(self, X: Any, y: Any) -> Self:
        X, y = validate_data(self, X, y, dtype=_FLOATS)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"y must hold two classes or more, but has one class: {y[0]!r}.")
        outputs = len(self.classes_) if len(self.classes_) > 2 else 1
        self._train(X, labels, outputs, _cross_entropy, 1 / len(X))
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        logits = self._outputs(X)
        return logits[:, 0] if logits.shape[1] == 1 else logits

    def predict_proba(self, X: Any) -> np.ndarray:
        logits = self.decision_function(X)
        return softmax(
            np.column_stack([0 * logits, logits]) if logits.ndim == 1 else logits, axis=1
        )

    def predict(self, X: Any) -> np.ndarray:
        chosen = self.predict_proba(X).argmax(axis=1)
        return self.classes_[chosen]

    @property
    def coef_(self) -> np.ndarray:
        return self._linear_layer()[0]

    @property
    def intercept_(self) -> np.ndarray:
        return self._linear_layer()[1]


def _squares(outputs: jax.Array, y: jax.Array) -> jax.Array:
    return optax.losses.l2_loss(outputs, y).sum() / len(y)


def _cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    if logits.ndim == 1:
        return optax.losses.sigmoid_binary_cross_entropy(logits, labels).mean()
    return optax.losses.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
