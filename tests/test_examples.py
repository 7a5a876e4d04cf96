"""The examples run and give the tutorial's numbers; the code in the docs runs."""

import re
import runpy
import types

import jax
import numpy as np
import pytest
import scipy.special
from support import DATA, ROOT

import gdjax as gd


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, *, draws=True):
        variables = runpy.run_path(str(ROOT / f"examples/{name}.py"))
        assert (tmp_path / f"{name}.png").exists() == draws
        return types.SimpleNamespace(**variables)

    return run


def test_parabola(example):
    assert example("parabola").run.trajectory[:4] == pytest.approx([3, 2.2, 1.72, 1.432])


def test_bowl(example):
    run = example("bowl").run
    assert (run.status, run.steps) == ("converged", 25)


def test_learning_rates(example):
    runs = example("learning_rates").runs
    for run, rate in zip(runs, [0.2, 0.5, 0.8, 1.05], strict=True):
        assert run.trajectory == pytest.approx(1 + 2 * (1 - 2 * rate) ** np.arange(11), abs=1e-4)
    assert list(runs.status) == ["completed"] * 3 + ["diverged"]


def test_saddle(example):
    found = example("saddle")
    assert np.asarray(found.runs.params) == pytest.approx(np.array([[0, 0], [0, 1]]), abs=1e-3)
    assert found.kinds == ["saddle", "minimum"]


def test_linear_regression(example):
    found = example("linear_regression")
    assert found.report
    assert "factor" in found.doubled.message
    assert found.run.params["w"] == pytest.approx(np.polyfit(found.x, found.y, 2)[1::-1], abs=1e-3)


def test_batch_sizes(example):
    found = example("batch_sizes")
    slope, _ = np.polyfit(found.X[:, 0], found.y, 1)
    assert [run.steps for run in found.runs] == [3000, 300, 30]
    # SGD never settles at this rate, but wanders around the answer.
    settled = [run.trajectory["w"][run.steps // 2 :].mean() for run in found.runs]
    assert settled == pytest.approx([slope] * 3, abs=0.3)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_tuning_a_penalty(example):
    found = example("tuning_a_penalty", draws=False)
    (X, y), penalties = found.training, np.logspace(-3, 1, 400)
    fits = (np.linalg.solve(X.T @ X / 40 + x * np.eye(30), X.T @ y / 40) for x in penalties)
    errors = [np.mean((found.held_out[0] @ w - found.held_out[1]) ** 2) for w in fits]
    assert np.exp(found.run.params) == pytest.approx(penalties[np.argmin(errors)], rel=0.03)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_learning_a_start(example):
    found = example("learning_a_start", draws=False)
    # No one curve fits this family of waves to better than 0.5, so the three steps must count.
    assert found.run.loss < 0.15 < 0.5 < found.run.history["loss"][0]


@pytest.mark.slow
def test_housing(example):
    found = example("housing")
    for fit in found.linear.values():
        assert (2 * fit.loss, 2 * fit.validation_loss) == pytest.approx((20.184, 28.406), abs=2e-3)
    assert (gd.summary(found.network).total, found.run.steps) == (10_113, 1200)
    assert 15 < found.run.validation_loss < 21
    assert found.runs.best.validation_loss < found.run.validation_loss
    shape = gd.diagnose(gd.models.linear_loss, found.start, found.train)
    measured = shape.min_curvature, shape.max_curvature, shape.max_stable_rate
    assert measured == pytest.approx((0.068675, 6.17135, 0.32408), rel=2e-5)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_choosing_a_rate(example):
    found = example("choosing_a_rate")
    assert found.automatic.validation_loss < 1.1 * found.pruned.best.validation_loss


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["equinox_model", "flax_model"])
@pytest.mark.slow
def test_other_libraries_models(example, name):
    found = example(name, draws=False)
    assert found.run.loss < found.y.var() / 10
    assert found.runs.best.loss == pytest.approx(found.run.loss, rel=0.3)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
@pytest.mark.optimised
def test_cnn(example):
    found = example("cnn", draws=False)
    found.run.params.eval()
    accuracy = np.mean(
        jax.jit(lambda model, X: model(X))(found.run.params, found.X_val).argmax(1) == found.y_val
    )
    assert found.run.history["validation_accuracy"][-1] == pytest.approx(float(accuracy), abs=0.002)
    assert accuracy > 0.95


@pytest.mark.slow
@pytest.mark.optimised
def test_variational_autoencoder(example):
    found = example("variational_autoencoder", draws=False)
    step, loss, reconstruction, kl = found.run.history.values()
    assert found.run.status == "completed"
    assert loss[step > 2000] == pytest.approx((reconstruction + kl)[step > 2000], rel=1e-5)
    assert loss[-1] > 1.05 * loss.min()
    # It must beat the mean image, which is the best that a code of no information can do.
    mean = found.images.mean(axis=0)
    assert loss[-1] < (scipy.special.entr(mean) + scipy.special.entr(1 - mean)).sum() - 0.5


@pytest.mark.slow
def test_sparse_classifier(example):
    found = example("sparse_classifier", draws=False)
    logits = found.X_val @ found.run.params["w"] + found.run.params["b"]
    assert found.run.status == "early_stopped"
    assert np.mean(logits.argmax(axis=1) == found.y_val) > 0.93


@pytest.mark.slow
def test_fine_tuning(example):
    found = example("fine_tuning", draws=False)
    np.testing.assert_array_equal(found.head_only.params[0]["w"], found.pretrained[0]["w"])
    assert found.whole.optimizer_state[0].count == 400
    assert found.whole.validation_loss < found.head_only.validation_loss


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_flax_nnx():
    from flax import nnx

    X, y = DATA
    graph, state = nnx.split(nnx.Linear(3, 1, rngs=nnx.Rngs(0)), nnx.Param)

    def loss(state, X, y):
        return ((nnx.merge(graph, state)(X)[:, 0] - y) ** 2).mean()

    runs = gd.sweep(loss, state, DATA, grid={"learning_rate": [0.001, 0.2]}, steps=200)
    exact = np.linalg.lstsq(np.column_stack([X, np.ones(len(X))]), y)[0]
    assert nnx.merge(graph, runs.best.params).kernel[:, 0] == pytest.approx(exact[:3], abs=1e-4)


PAGES = [
    path
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if "```python" in path.read_text(encoding="utf-8")
]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    variables = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL):
        exec(compile(block, page.name, "exec"), variables)
    assert {"gd", "GDRegressor"} & variables.keys()
