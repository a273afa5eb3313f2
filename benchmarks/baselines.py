"""The classifiers that leansvm is compared with, each using every core where it can."""

from importlib.util import find_spec
from itertools import combinations

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
lazy from lightgbm import LGBMClassifier
lazy from sklearnex.ensemble import RandomForestClassifier as IntelForest
lazy from sklearnex.svm import SVC as IntelSVC

_BLOCK_SIZE = 512  # rows in each matrix product


class MatrixSvm:
    """A fitted `pipeline` of a scaler and an `SVC`, evaluated as float32 matrix products."""

    def __init__(self, pipeline):
        self._scaler, svc = pipeline
        self._classes, self._gamma = svc.classes_, np.float32(svc.gamma)
        self._vectors = svc.support_vectors_.astype(np.float32)
        class_count = len(svc.classes_)
        vector_classes = np.repeat(np.arange(class_count), svc.n_support_)
        self._pairs = np.array(list(combinations(range(class_count), 2)))
        sign = -1 if class_count == 2 else 1
        columns = [
            svc.dual_coef_[j - 1] * (vector_classes == i)
            + svc.dual_coef_[i] * (vector_classes == j)
            for i, j in self._pairs
        ]
        self._weights, self._bias = sign * np.array(columns, np.float32).T, sign * svc.intercept_

    def predict(self, X):
        """Return the class of each row of `X`, by one-versus-one voting."""
        rows = self._scaler.transform(X).astype(np.float32)
        first_class, second_class = np.eye(len(self._classes), dtype=np.float32)[self._pairs.T]
        scaled_norms, votes = self._gamma * np.square(self._vectors).sum(axis=1), []
        for block in np.array_split(rows, 1 + len(rows) // _BLOCK_SIZE):
            exponents = (2 * self._gamma * block) @ self._vectors.T
            exponents -= scaled_norms
            exponents -= self._gamma * np.square(block).sum(axis=1, keepdims=True)
            similarities = np.exp(exponents.clip(-40, out=exponents), out=exponents)
            is_first = similarities @ self._weights + self._bias > 0
            votes.append(is_first @ (first_class - second_class) + second_class.sum(axis=0))
        return self._classes[np.concatenate(votes).argmax(axis=1)]


def fit_svc(X, y, *, C, gamma):
    """Return a scaler and an `SVC` with `C` and `gamma`, fitted to `X` and `y`."""
    return make_pipeline(StandardScaler(), SVC(C=C, gamma=gamma)).fit(X, y)


def fit_tuned_svc(X, y):
    """Return a scaler and a five-fold grid search of `SVC`, fitted to `X` and `y`."""
    grid = {"C": [1, 10, 100, 1_000], "gamma": np.array([0.25, 1, 4, 16]) / X.shape[1]}
    return make_pipeline(StandardScaler(), GridSearchCV(SVC(), grid, cv=5, n_jobs=-1)).fit(X, y)


def fit_forest(X, y):
    """Return a random forest of 100 trees, fitted to `X` and `y`."""
    return RandomForestClassifier(100, n_jobs=-1, random_state=0).fit(X, y)


def fit_boosting(X, y):
    """Return histogram gradient boosting, fitted to `X` and `y`.

    Without L2 regularisation, it diverges on a class of a few rows.
    """
    return HistGradientBoostingClassifier(l2_regularization=1, random_state=0).fit(X, y)


def fit_baselines(X, y, *, C, gamma):
    """Return the baselines of prediction speed by name, fitted to `X` and `y`.

    The SVMs use `C` and `gamma`. scikit-learn-intelex is optional, since it exists only for x86.
    """
    svc = fit_svc(X, y, C=C, gamma=gamma)
    baselines = {"`SVC`": svc, "Matrix product": MatrixSvm(svc)}
    if find_spec("sklearnex"):
        baselines["intelex"] = make_pipeline(StandardScaler(), IntelSVC(C=C, gamma=gamma)).fit(X, y)
        baselines["intelex's forest"] = IntelForest(100, n_jobs=-1, random_state=0).fit(X, y)
    else:
        print("Skipping scikit-learn-intelex, which is not installed.")
    baselines["Forest"] = fit_forest(X, y)
    baselines["LightGBM"] = LGBMClassifier(reg_lambda=1, verbose=-1).fit(X, y)
    return baselines
