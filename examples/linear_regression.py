"""Linear regression on polynomial features: check the hand-derived gradient, then descend."""

import numpy as np

import gdjax as gd

rng = np.random.default_rng(0)
x = rng.uniform(-1, 1, 200)
X = np.column_stack([x, x**2])
y = 2 * x - 3 * x**2 + 1 + rng.normal(0, 0.1, 200)

start = gd.models.init_linear(2)
report = gd.check_grad(gd.models.linear_loss, start, (X, y), against=gd.models.linear_gradient)
print("With the 1/2:   ", report)


def mean_square(params, X, y):
    return ((gd.models.linear(params, X) - y) ** 2).mean()


doubled = gd.check_grad(mean_square, start, (X, y), against=gd.models.linear_gradient)
print("Without the 1/2:", doubled)

run = gd.minimize(gd.models.linear_loss, start, (X, y), learning_rate=0.5, steps=1000, gtol=1e-5)
print(f"w = {run.params['w']}, b = {run.params['b']:.4f} after {run.steps} steps")

gd.plot.history(run).figure.savefig("linear_regression.png")
