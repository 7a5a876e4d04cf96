"""A saddle at (0, 0) between two minima: descent stalls on its ridge and escapes from beside it."""

import gdjax as gd


def f(p):
    return p[0] ** 2 + p[1] ** 4 / 4 - p[1] ** 2 / 2


starts = [[1.5, 0.0], [1.5, 0.01]]
runs = gd.sweep(
    f, None, grid={"params": starts}, learning_rate=0.1, steps=1000, gtol=1e-4, trajectory=True
)
kinds = [gd.diagnose(f, run.params).kind for run in runs]
for start, run, kind in zip(starts, runs, kinds, strict=True):
    print(f"From {start}: {run.params.round(3)} after {run.steps} steps, a {kind}.")

gd.plot.descent(f, runs).figure.savefig("saddle.png")
