"""Twenty scikit-learn pipelines, exported with skl2onnx's default options.

Each is quantized, with a report that agrees with a plain run, or is refused for its true reason.
"""

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn import datasets, ensemble, linear_model, neural_network, preprocessing, svm
from sklearn.calibration import CalibratedClassifierCV
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.impute import SimpleImputer
from sklearn.multiclass import OneVsRestClassifier
from sklearn.naive_bayes import GaussianNB, MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeClassifier

import nc_onnx
from tests.models.builder import run_all

pytestmark = [
    pytest.mark.filterwarnings("ignore::nc_onnx.NcOnnxWarning"),
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
]
X, DIGITS = datasets.load_digits(return_X_y=True)
X = X.astype(np.float32)
WORDS = np.array([f"digit {digit}" for digit in DIGITS])
FIT, CALIBRATE, CHECK = slice(600), slice(600, 800), slice(800, 1300)


def mlp():
    return neural_network.MLPClassifier((64,), max_iter=60, random_state=0)


def logistic():
    return linear_model.LogisticRegression(max_iter=60)


QUANTIZED = {
    "mlp": ([mlp()], DIGITS),
    "mlp, string labels": ([preprocessing.StandardScaler(), mlp()], WORDS),
    "mlp, imputed": ([SimpleImputer(), preprocessing.MinMaxScaler(), mlp()], DIGITS),
    "mlp regressor": ([neural_network.MLPRegressor(max_iter=60, random_state=0)], DIGITS),
    "logistic": ([logistic()], DIGITS),
    "logistic, two classes": ([preprocessing.Normalizer(), logistic()], DIGITS > 4),
    "pca, logistic": ([PCA(32, random_state=0), logistic()], WORDS),
    "perceptron": ([preprocessing.MaxAbsScaler(), linear_model.Perceptron()], DIGITS),
    "sgd": ([linear_model.SGDClassifier(loss="log_loss", random_state=0)], DIGITS),
    "ridge": ([linear_model.Ridge(100)], DIGITS),
    "discriminant": ([LinearDiscriminantAnalysis()], DIGITS),
    "one against the rest": ([OneVsRestClassifier(logistic())], DIGITS % 3),
    "calibrated": ([CalibratedClassifierCV(logistic(), cv=2)], DIGITS),
    "multinomial bayes": ([MultinomialNB()], DIGITS),
    "pca, forest": ([PCA(16, random_state=0), ensemble.RandomForestClassifier(8)], DIGITS),
}
REFUSED = {
    "tree": (DecisionTreeClassifier(random_state=0), "attributes of TreeEnsembleClassifier"),
    "boosting": (ensemble.GradientBoostingClassifier(n_estimators=3), "attributes of TreeEns"),
    "svc": (svm.SVC(), "attributes of SVMClassifier"),
    "gaussian bayes": (GaussianNB(), "no Conv, MatMul"),
    "neighbours": (KNeighborsClassifier(), "no Conv, MatMul"),
}


def exported(steps, labels):
    return to_onnx(make_pipeline(*steps).fit(X[FIT], labels[FIT]), X[:1])


def scores(model, rows):
    """The last output for each row, a classifier's dicts as numbers."""
    found = [outputs[-1][0] for outputs in run_all(model, [{"X": row[None]} for row in rows])]
    return np.array([list(row.values()) if isinstance(row, dict) else row for row in found])


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_pipeline_is_quantized_and_truly_judged(name):
    model, rows = exported(*QUANTIZED[name]), X.copy()
    if "imputed" in name:
        rows[::3, 20] = np.nan
    result = nc_onnx.quantize(model, data=rows[CALIBRATE])
    assert [v.type for v in result.model.graph.output] == [v.type for v in model.graph.output]
    assert any(layer.form != "fp32" for layer in result.report.layers)
    want, got = scores(model, rows[CHECK]), scores(result.model, rows[CHECK])
    measured = 10 * np.log10(np.sum(want**2) / np.sum((want - got) ** 2))
    agreement = np.mean(want.argmax(axis=1) == got.argmax(axis=1))
    assert measured > 15
    assert agreement > 0.95
    assert result.report.outputs[-1].sqnr_db is not None
    assert result.report.verdict != "inaccurate" or agreement < 0.98


@pytest.mark.parametrize("name", REFUSED)
def test_a_pipeline_without_weights_is_refused_for_that_reason(name):
    estimator, cause = REFUSED[name]
    with pytest.raises(nc_onnx.NothingToQuantizeError, match=cause):
        nc_onnx.quantize(exported([estimator], DIGITS), data=X[CALIBRATE])
