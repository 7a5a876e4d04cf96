"""Digits as sparse rows: each pixel's grey level is one-hot, and no row is ever made dense."""

import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import OneHotEncoder

import gdjax as gd

pixels, digits = load_digits(return_X_y=True)
X, X_val, y, y_val = train_test_split(
    OneHotEncoder().fit_transform(pixels // 4), digits, train_size=1400, random_state=0
)


def loss(params, X, y):
    logits = X @ params["w"] + params["b"]
    cross_entropy = optax.losses.softmax_cross_entropy_with_integer_labels(logits, y).mean()
    return cross_entropy, {"accuracy": (logits.argmax(axis=1) == y).mean()}


start = {"w": np.zeros((X.shape[1], 10)), "b": np.zeros(10)}
options = {"optimizer": optax.adam, "learning_rate": 0.01, "batch_size": 50, "epochs": 100}
stopping = {"validation_data": (X_val, y_val), "patience": 3, "min_delta": 0.005}
run = gd.minimize(loss, start, (X, y), **options, **stopping)
print(run, f"\nHeld-out accuracy: {run.history['validation_accuracy'][-1]:.1%}")
