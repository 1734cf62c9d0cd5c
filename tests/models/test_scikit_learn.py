"""Models that skl2onnx exports give scikit-learn's results."""

import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn import datasets, ensemble, linear_model, naive_bayes, neighbors, neural_network, preprocessing, svm, tree
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

import tenon
from support import assert_close, cli

pytestmark = pytest.mark.filterwarnings("ignore")

WINES, GROWERS = datasets.load_wine(return_X_y=True)
RAW = WINES.astype(np.float32)
SCALED = preprocessing.scale(WINES).astype(np.float32)
LABELS = {"two": 5 * (GROWERS == 1) + 2, "three": GROWERS, "named": np.array(["é", "b", "c"], object)[GROWERS]}

CLASSIFIERS = {
    "scaled MLP": lambda: make_pipeline(preprocessing.StandardScaler(), neural_network.MLPClassifier(8, max_iter=30)),
    "logistic regression": linear_model.LogisticRegression,
    "random forest": lambda: ensemble.RandomForestClassifier(11),
    "gradient boosting": lambda: ensemble.GradientBoostingClassifier(n_estimators=10),
    "AdaBoost": lambda: ensemble.AdaBoostClassifier(n_estimators=5),
    "tree": tree.DecisionTreeClassifier,
    "SVM": lambda: svm.SVC(probability=True),
    "polynomial SVM": lambda: svm.SVC(kernel="poly", coef0=1, probability=True),
    "sigmoid SVM": lambda: svm.NuSVC(kernel="sigmoid", probability=True),
    "neighbours": lambda: make_pipeline(PCA(4), neighbors.KNeighborsClassifier()),
    "naive Bayes": naive_bayes.GaussianNB,
    "binary naive Bayes": naive_bayes.BernoulliNB,
}
REGRESSORS = {
    "ridge": lambda: make_pipeline(preprocessing.Normalizer(), linear_model.Ridge()),
    "random forest": lambda: ensemble.RandomForestRegressor(10),
    "gradient boosting": lambda: ensemble.GradientBoostingRegressor(n_estimators=10),
    "SVM": svm.SVR,
    "linear SVM": svm.LinearSVR,
    "neighbours": neighbors.KNeighborsRegressor,
    "one-class SVM": svm.OneClassSVM,
    "isolation forest": lambda: ensemble.IsolationForest(n_estimators=3),
}
TEXTS = ["The cat sat on the mat.", "Dogs chase cats; cats chase mice!", "", "THE DOG sat, and the cat ran", "mice ran"]


@pytest.fixture(autouse=True)
def repeatable():
    np.random.seed(0)


def run(model, **feed):
    return tenon.InferenceSession(model).run(None, feed)


def check_classifier(estimator, model, x, /, **feed):
    labels, maps = run(model, **feed)
    np.testing.assert_array_equal(labels, estimator.predict(x))
    assert all(list(row) == list(estimator.classes_) for row in maps)
    assert_close(np.float32([list(row.values()) for row in maps]), estimator.predict_proba(x).astype(float))


@pytest.mark.parametrize("name", CLASSIFIERS)
@pytest.mark.parametrize("labels", LABELS)
def test_classifier(name, labels):
    x = RAW if name in ("scaled MLP", "SVM") else SCALED
    estimator = CLASSIFIERS[name]().fit(x[::2], LABELS[labels][::2])
    check_classifier(estimator, to_onnx(estimator, x[:1]), x, X=x)


@pytest.mark.parametrize("make", [svm.SVC, svm.LinearSVC, lambda: svm.SVC(kernel="linear")])
@pytest.mark.parametrize("labels", ["two", "three"])
def test_decision_functions(make, labels):
    estimator = make().fit(SCALED[::2], LABELS[labels][::2])
    options = {} if isinstance(estimator, svm.LinearSVC) else {"zipmap": False}
    found, scores = run(to_onnx(estimator, SCALED[:1], options=options), X=SCALED)
    np.testing.assert_array_equal(found, estimator.predict(SCALED))
    # Of two classes, libsvm's score is for the first.
    assert_close(scores[:, 0] if labels == "two" else scores, estimator.decision_function(SCALED).astype(float))


@pytest.mark.parametrize("name", REGRESSORS)
def test_regressor(name):
    estimator = REGRESSORS[name]().fit(SCALED[::2], WINES[::2, 0])
    model = to_onnx(estimator, SCALED[:1], target_opset={"": 21, "ai.onnx.ml": 3})
    np.testing.assert_allclose(run(model, X=SCALED)[0].ravel(), estimator.predict(SCALED), 2e-5)


@pytest.mark.parametrize(
    "vectorizer",
    [
        TfidfVectorizer(),
        TfidfVectorizer(ngram_range=(1, 2)),
        CountVectorizer(ngram_range=(2, 3), binary=True),
    ],
    ids=str,
)
def test_text(vectorizer):
    estimator = make_pipeline(vectorizer, linear_model.LogisticRegression()).fit(TEXTS, [0, 1, 0, 2, 1])
    model = to_onnx(estimator, initial_types=[("text", StringTensorType([None]))])
    texts = [*TEXTS, "unseen words, and the cat sat"]
    check_classifier(estimator, model, texts, text=texts)


def test_a_table_with_categories_and_gaps():
    numbers = np.where(SCALED[:, :3] > 1, np.nan, SCALED[:, :3])
    kinds = np.array(["dry", "sweet", "rosé"], object)[np.arange(len(numbers)) % 3, None]
    table = np.hstack([numbers.astype(object), kinds])
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), preprocessing.MinMaxScaler()), [0, 1, 2]),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [3]),
        (preprocessing.OrdinalEncoder(), [3]),
    )
    estimator = make_pipeline(columns, linear_model.LogisticRegression()).fit(table, GROWERS)
    model = to_onnx(estimator, initial_types=[("x", FloatTensorType([None, 3])), ("kind", StringTensorType([None, 1]))])
    check_classifier(estimator, model, table, x=numbers, kind=kinds)


def test_the_command_runs_and_converts_a_classifier(tmp_path):
    estimator = CLASSIFIERS["SVM"]().fit(RAW, LABELS["named"])
    onnx.save(to_onnx(estimator, RAW[:1]), tmp_path / "model.onnx")
    np.save(tmp_path / "x.npy", RAW)
    cli("convert", "model.onnx", "--standard", "-o", "standard.onnx", cwd=tmp_path)
    onnx.checker.check_model(tmp_path / "standard.onnx")
    cli("run", "standard.onnx", "-i", "x.npy", "-o", "y.npz", cwd=tmp_path)
    arrays = np.load(tmp_path / "y.npz")
    assert list(arrays["output_label"]) == list(estimator.predict(RAW))
    assert list(arrays["output_probability.keys"]) == list(estimator.classes_)
    assert_close(arrays["output_probability"], estimator.predict_proba(RAW))
    outputs = tenon.InferenceSession(tmp_path / "model.onnx").get_outputs()
    assert [output.type for output in outputs] == ["tensor(string)", "seq(map(string,tensor(float)))"]
