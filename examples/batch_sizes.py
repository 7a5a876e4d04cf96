"""Batch, mini-batch and stochastic descent on one problem."""

import matplotlib.pyplot as plt
import numpy as np

import gdjax as gd

rng = np.random.default_rng(0)
X = rng.normal(size=(100, 1))
y = 3 * X[:, 0] + 4 + rng.normal(size=100)

runs = gd.sweep(
    gd.models.linear_loss,
    gd.models.init_linear(1),
    (X, y),
    grid={"batch_size": [1, 10, 100]},
    learning_rate=0.1,
    epochs=30,
    trajectory=True,
)
print(runs)

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4.5), layout="constrained")
gd.plot.descent(gd.models.linear_loss, runs, (X, y), ax=left)
gd.plot.history(runs, ax=right)
figure.savefig("batch_sizes.png")
