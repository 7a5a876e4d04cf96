import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import datasets
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from sklearn.utils.estimator_checks import parametrize_with_checks

from gdjax.sklearn import GDClassifier, GDRegressor

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("default")
@parametrize_with_checks([GDRegressor(), GDClassifier()])
def test_scikit_learns_own_checks(estimator, check):
    check(estimator)


def split(name):
    X, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    return train_test_split(scale(X), y, random_state=0)


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_default_regressor_matches_least_squares(unit):
    X, X_test, y, y_test = split("diabetes")
    model, exact = GDRegressor().fit(X, y * unit), LinearRegression().fit(X, y * unit)
    assert model.score(X_test, y_test * unit) == pytest.approx(
        exact.score(X_test, y_test * unit), abs=0.01
    )
    assert model.predict(X) == pytest.approx(X @ model.coef_ + model.intercept_)
    assert model.loss_curve_[-1] == pytest.approx(
        np.mean((model.predict(X) - y * unit) ** 2) / 2, rel=1e-3
    )


@pytest.mark.parametrize("units", [1, np.logspace(-3, 4, 10)], ids=["standardised", "raw"])
def test_alpha_is_ridge_at_any_scale(units):
    X, _, y, _ = split("diabetes")
    X = (X + 3) * units
    model, exact = GDRegressor(alpha=0.1).fit(X, y), Ridge(0.1 * len(X)).fit(X, y)
    assert model.coef_ * units == pytest.approx(exact.coef_ * units, abs=0.05)
    assert model.predict(X) == pytest.approx(exact.predict(X), abs=0.1)


@pytest.mark.parametrize("name", ["wine", "breast_cancer"])
def test_default_classifier_matches_logistic_regression(name):
    X, X_test, y, _ = split(name)
    labels = np.array(["low", "mid", "high"])[y]
    model, exact = GDClassifier().fit(X, labels), LogisticRegression(tol=1e-8).fit(X, labels)
    assert model.predict_proba(X_test) == pytest.approx(exact.predict_proba(X_test), abs=0.01)
    assert (model.predict(X_test) == exact.predict(X_test)).all()
    assert model.coef_.shape == exact.coef_.shape


def test_a_network_in_a_pipeline_and_a_grid_search():
    X, y = datasets.make_moons(300, noise=0.1, random_state=0)
    frame = pd.DataFrame(X, columns=["a", "b"])
    model = GDClassifier(learning_rate=0.03, early_stopping=True, batch_size=20, random_state=0)
    grid = {"gdclassifier__hidden_layer_sizes": [(), (32,)]}
    search = GridSearchCV(make_pipeline(StandardScaler(), model), grid, cv=3).fit(frame, y)
    assert search.best_params_ == {"gdclassifier__hidden_layer_sizes": (32,)}
    assert cross_val_score(search.best_estimator_, frame, y, cv=3).mean() > 0.93
    restored = pickle.loads(pickle.dumps(model.fit(frame, y)))
    assert (restored.predict(frame) == model.predict(frame)).all()
    with pytest.raises(ValueError, match="feature names"):
        restored.predict(frame[["b", "a"]])
