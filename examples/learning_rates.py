"""Four learning rates in one sweep: slow, exact in one step, oscillating and diverging."""

import gdjax as gd


def f(x):
    return x**2 - 2 * x + 2


runs = gd.sweep(f, 3, grid={"learning_rate": [0.2, 0.5, 0.8, 1.05]}, steps=10, trajectory=True)
print(runs)
for run in runs:
    print(f"η = {run.settings['learning_rate']}: x =", run.trajectory[:5].round(3), "...")

gd.plot.trajectory(runs).figure.savefig("learning_rates.png")
