"""Boston house prices: a linear model in three modes, then a ReLU network and a sweep of its rate.

The data are from Harrison and Rubinfeld, "Hedonic housing prices and the demand for clean air"
(1978), as shipped in mlxtend. Their column B is derived from the share of Black residents in each
town. They are here to reproduce a well-known exercise, and are not fit for pricing homes.
"""

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from mlxtend.data import boston_housing_data
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import gdjax as gd

X, X_test, y, y_test = train_test_split(*boston_housing_data(), test_size=0.3, random_state=123)
scaler = StandardScaler().fit(X)
train, test = (scaler.transform(X), y), (scaler.transform(X_test), y_test)

# A rate that decays lets the noisy modes settle on the least-squares fit.
modes = {
    "batch": {"learning_rate": 0.2, "steps": 1000},
    "mini-batch": {
        "learning_rate": optax.exponential_decay(0.05, 60_000, 1e-4),
        "batch_size": 59,
        "steps": 60_000,
    },
    "SGD": {
        "learning_rate": optax.exponential_decay(0.003, 708_000, 1e-3),
        "batch_size": 1,
        "steps": 708_000,
    },
}
linear = {}
for mode, options in modes.items():
    start = gd.models.init_linear(13)
    fit = linear[mode] = gd.minimize(
        gd.models.linear_loss, start, train, validation_data=test, **options
    )
    # The loss is half the mean square.
    print(
        f"Linear, {mode:10}: train MSE {2 * fit.loss:.3f}, test MSE {2 * fit.validation_loss:.3f}"
    )


def mean_square(params, X, y):
    return ((gd.models.mlp(params, X) - y) ** 2).mean()


network = gd.models.init_mlp(jax.random.key(0), [13, 128, 64, 1])
print(f"\n{gd.summary(network)}\n")
options = {"optimizer": optax.adam, "batch_size": 32, "epochs": 100, "validation_data": test}
run = gd.minimize(mean_square, network, train, learning_rate=1e-3, **options)
print(f"{run}\n")

figure, axes = plt.subplots(2, 3, figsize=(11, 5.5), layout="constrained")
for number, (layer, column) in enumerate(zip(run.params, axes.T, strict=True), 1):
    for ax, name, values in zip(
        column, ("weights", "biases"), (layer["w"], layer["b"]), strict=True
    ):
        print(f"Layer {number} {name:7} {values.shape!s:10} {values.ravel()[:4]}")
        ax.hist(np.ravel(values), bins=30)
        ax.locator_params(nbins=5)
        ax.set(xlabel=f"layer {number} {name}", ylabel="count")
figure.savefig("housing_layers.png")

rates = {"learning_rate": np.logspace(-5, 0, 32)}
runs = gd.sweep(mean_square, network, train, grid=rates, **options)
print(f"\n{runs}")

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
gd.plot.history(run, ax=left)
gd.plot.sweep(runs, ax=right)
figure.savefig("housing.png")
