"""Default training against a tuned `SVC` and trees: accuracy, size, time and privacy."""

import numpy as np
from sklearn.metrics import accuracy_score, balanced_accuracy_score, roc_auc_score

from benchmarks.baselines import fit_boosting, fit_forest, fit_tuned_svc
from benchmarks.datasets import (
    DATA_DIRECTORY,
    add_missing_values,
    fit_all_datasets,
    fit_with_defaults,
    load_split,
    load_table,
    simulate_split,
    split_in_half,
)
from benchmarks.measure import format_accuracies, print_heading, print_row, time_call

_MISSING_FRACTION = 0.08
_MEMBERSHIP_DATASETS = "sonar", "ionosphere", "spectf", "modis_ndvi_mato_grosso"
_MEMBERSHIP_SPLIT_COUNT = 3


def main():
    """Print every table of this part."""
    compare_with_baselines()
    measure_missing_values()
    measure_membership_inference()


def compare_with_baselines():
    """Print the accuracy, model size and training time on each data set."""
    classifiers = "leansvm", "`SVC`", "Forest", "Boosting"
    size_columns = "Prototypes", "Support vectors", "`SVC`'s"
    title = "Default training: accuracy / balanced accuracy in %, size and seconds"
    print_heading(title, "Data", *classifiers, "Kernel", *size_columns, "leansvm, s", "Search, s")
    results = []
    for name, fits in fit_all_datasets().items():
        metrics = zip(*map(_evaluate_fit, fits), strict=True)
        scores, sizes, seconds = (np.mean(metric, axis=0) for metric in metrics)
        kernels = ", ".join(sorted({fit.estimator.kernel_ for fit in fits}))
        size_cells = [f"{size:,.0f}" for size in sizes]
        print_row(name, *format_accuracies(scores), kernels, *size_cells, *seconds)
        results.append((scores, sizes, seconds))
    scores, sizes, seconds = map(np.array, zip(*results, strict=True))
    print_row(
        "Mean, or total", *format_accuracies(scores.mean(axis=0)), *[""] * 4, *seconds.sum(axis=0)
    )
    print()
    for svm_name, vector_counts in (("its own SVM", sizes[:, 1]), ("`SVC`", sizes[:, 2])):
        ratios = (vector_counts / sizes[:, 0])[vector_counts > 500]
        print(
            f"Where {svm_name} has over 500 support vectors, leansvm has at least "
            f"{ratios.min():.0f} times fewer prototypes, and {np.median(ratios):.0f} times at the "
            "median."
        )


def measure_missing_values():
    """Print the accuracy on rows with missing values."""
    title = "With missing values and `max_missing` 0.5: accuracy in %"
    print_heading(title, "Data", "Incomplete rows, %", "Classified, %", "leansvm", "Boosting")
    complete = load_split("satimage") if DATA_DIRECTORY else simulate_split(36, 6)
    incomplete = add_missing_values(complete, _MISSING_FRACTION)
    fits = {f"{_MISSING_FRACTION:.0%} of values missing": fit_with_defaults(incomplete)}
    if DATA_DIRECTORY:
        fits["credit"] = fit_all_datasets()["credit"][0]
    for name, (split, estimator, _) in fits.items():
        X, y, X_test, y_test = split.to_numeric(impute=False)
        predictions = np.asarray(estimator.model_.predict(split.X_test, max_missing=0.5))
        fractions = (
            np.isnan(X_test).any(axis=1).mean(),
            np.isin(predictions, estimator.classes_).mean(),
            (predictions == y_test).mean(),
            fit_boosting(X, y).score(X_test, y_test),
        )
        print_row(name, *(100 * float(fraction) for fraction in fractions))


def measure_membership_inference():
    """Print how well the confidence in a row's label separates training rows from test rows."""
    print_heading("Membership inference: AUC", "Data", "leansvm", "`SVC`", "Forest")
    if DATA_DIRECTORY:
        datasets = {name: load_table(name) for name in _MEMBERSHIP_DATASETS}
    else:
        datasets = {"simulated": simulate_split(12, 5, row_count=1_000)[:2]}
    results = []
    for name, (X, y) in datasets.items():
        splits = [split_in_half(X, y, seed) for seed in range(_MEMBERSHIP_SPLIT_COUNT)]
        results.append(np.mean([_compute_membership_aucs(split) for split in splits], axis=0))
        print_row(name, *results[-1])
    print_row("Mean", *np.mean(results, axis=0))


def _evaluate_fit(fit):
    """Return the (4, 2) accuracies of leansvm and the baselines, then model sizes and seconds."""
    imputed, incomplete = fit.split.to_numeric(), fit.split.to_numeric(impute=False)
    search_seconds, svc = time_call(fit_tuned_svc, imputed.X, imputed.y)
    predictions_by_classifier = [
        fit.estimator.predict(fit.split.X_test),
        svc.predict(imputed.X_test),
        fit_forest(imputed.X, imputed.y).predict(imputed.X_test),
        fit_boosting(incomplete.X, incomplete.y).predict(incomplete.X_test),
    ]
    metrics = accuracy_score, balanced_accuracy_score
    scores = [
        [100 * metric(imputed.y_test, predictions) for metric in metrics]
        for predictions in predictions_by_classifier
    ]
    sizes = (
        len(fit.estimator.prototypes_),
        fit.estimator.n_support_vectors_,
        len(svc[-1].best_estimator_.support_),
    )
    return scores, sizes, (fit.seconds, search_seconds)


def _compute_membership_aucs(split):
    """Return the AUC of membership inference for leansvm, a tuned `SVC` and a forest."""
    rows, labels = np.vstack([split.X, split.X_test]), np.concatenate([split.y, split.y_test])
    is_member = np.arange(len(rows)) < len(split.y)
    margins = fit_tuned_svc(split.X, split.y).decision_function(rows)
    confidences = (
        fit_with_defaults(split).estimator.predict_proba(rows),
        margins if margins.ndim == 2 else np.column_stack([-margins, margins]),
        fit_forest(split.X, split.y).predict_proba(rows),
    )
    is_true_class = labels[:, None] == np.unique(labels)
    return [roc_auc_score(is_member, confidence[is_true_class]) for confidence in confidences]
