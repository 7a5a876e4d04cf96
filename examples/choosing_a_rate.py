"""Three ways to find a learning rate, on the diabetes data that ship in scikit-learn."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import scale

import gdjax as gd

X, y = map(scale, load_diabetes(return_X_y=True))
problem = gd.models.linear_loss, gd.models.init_linear(10), (X[:300], y[:300])
options = {"batch_size": 32, "epochs": 100, "validation_data": (X[300:], y[300:])}

# The curvature gives the limit for batch descent.
diagnosis = gd.diagnose(*problem)
print(f"{diagnosis}\n")

pruned = gd.sweep(*problem, grid={"learning_rate": np.logspace(-5, 0, 64)}, prune=True, **options)
print(f"{pruned}\n")

automatic = gd.minimize(*problem, learning_rate="auto", **options)
print(automatic)

grid = {"learning_rate": np.logspace(-4, 0, 13), "batch_size": [1, 8, 64]}
both = gd.sweep(*problem, grid=grid, **options | {"batch_size": None})

figure, (left, right) = plt.subplots(1, 2, figsize=(11, 4), layout="constrained")
gd.plot.sweep(pruned, ax=left)
gd.plot.sweep(both, ax=right)
figure.savefig("choosing_a_rate.png")
