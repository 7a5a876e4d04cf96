"""Two dimensions: descend x² + y² until the gradient's norm is below 1e-4."""

import gdjax as gd


def f(point):
    return point["x"] ** 2 + point["y"] ** 2


run = gd.minimize(f, {"x": -10, "y": -5}, learning_rate=0.2, steps=1000, gtol=1e-4, trajectory=True)
print(run)

gd.plot.descent(f, run, surface=True).figure.savefig("bowl.png")
