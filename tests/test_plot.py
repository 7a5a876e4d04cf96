import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot
from support import HELD_OUT, fit, parabola, sweep

import gdjax as gd


def legend(ax):
    ax.figure.canvas.draw()
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_history_draws_both_losses_on_the_given_axes():
    run, (_, ax) = fit(validation_data=HELD_OUT, epochs=20), pyplot.subplots()
    assert gd.plot.history(run, ax=ax) is ax
    assert [line.get_ydata().tolist() for line in ax.lines] == [
        x.tolist() for x in run.history.values()
    ]
    assert (ax.get_xlabel(), ax.get_yscale(), legend(ax)) == (
        "epoch",
        "log",
        ["training", "validation"],
    )


def test_many_runs_and_diverged_ones_stay_readable():
    runs = sweep({"learning_rate": np.logspace(-3, 2, 64)}, trajectory=True)
    for plot in (gd.plot.history, gd.plot.trajectory, gd.plot.sweep):
        ax = plot(runs)
        ax.figure.canvas.draw()
        assert max(map(abs, ax.get_ylim())) < 1e5
    assert ax.get_xscale() == "log"
    assert legend(ax) == ["diverged", f"best: {runs.best.loss:.4g}"]


def test_two_axes_make_a_heat_map():
    runs = sweep({"seed": [0, 1], "learning_rate": [0.01, 0.1, 0.2]})
    ax = gd.plot.sweep(runs)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("learning_rate", "seed")
    assert np.array_equal(ax.images[0].get_array(), runs.loss.reshape(2, 3))


def test_iterates_lie_on_the_curve():
    run = gd.minimize(parabola, 3, learning_rate=0.2, steps=5, trajectory=True)
    for line in gd.plot.descent(parabola, run).lines:
        assert line.get_ydata() == pytest.approx(parabola(line.get_xdata()))


@pytest.mark.parametrize("surface", [False, True])
def test_two_parameters_with_a_diverged_run(surface):
    def bowl(p):
        return jnp.sum(p**2)

    runs = gd.sweep(bowl, [2, 1], grid={"learning_rate": [0.1, 3]}, steps=100, trajectory=True)
    ax = gd.plot.descent(bowl, runs, surface=surface)
    assert legend(ax) == ["learning_rate = 0.1", "learning_rate = 3 (diverged)"]
    assert (ax.name == "3d") == surface
    assert max(map(abs, ax.get_xlim())) < 10


def test_plots_say_what_they_need():
    with pytest.raises(ValueError, match="trajectory=True"):
        gd.plot.trajectory(fit())
    with pytest.raises(ValueError, match="one or two parameters"):
        gd.plot.descent(gd.models.linear_loss, fit(trajectory=True))
