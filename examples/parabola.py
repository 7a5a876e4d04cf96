"""Gradient descent in one dimension: x := x − η df/dx on f = x² − 2x + 2."""

import gdjax as gd


def f(x):
    return x**2 - 2 * x + 2


run = gd.minimize(f, 3, learning_rate=0.2, steps=10, trajectory=True)
print("x:", run.trajectory.round(4))

gd.plot.descent(f, run).figure.savefig("parabola.png")
