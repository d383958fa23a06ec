"""The error of imputed views and cells, in units of each column's standard deviation."""

import numpy as np
from sklearn.impute import KNNImputer, SimpleImputer

from divide_fast import DIVIDE
from study.jobs import Job, Study, Table

BASELINES = {"KNNImputer, standardized": KNNImputer, "column means": SimpleImputer}
CELL_FRACTION = 0.2


def run(job: Job, study: Study) -> dict[str, float]:
    """Remove whole views from a fraction `job.missing` of the samples or, if that is 0, CELL_FRACTION of the cells."""
    views, labels_true, mask = study.data(job)
    complete, view_sizes = np.hstack(views).astype(float), [view.shape[1] for view in views]
    removed_mask = ~np.repeat(mask, view_sizes, axis=1)
    if not job.missing:
        removed_mask = np.random.default_rng(job.seed).random(complete.shape) < CELL_FRACTION
    incomplete = np.where(removed_mask, np.nan, complete)
    if job.variant in BASELINES:
        scales = np.nanstd(incomplete, 0)
        imputed = BASELINES[job.variant]().fit_transform(incomplete / scales) * scales
    else:
        # The imputer is the same in both estimators, and does not depend on the networks.
        model = DIVIDE(
            labels_true.max() + 1, view_sizes=view_sizes, max_steps=0, device=study.device, random_state=job.seed
        )
        imputed = np.hstack(model.fit(incomplete).impute(incomplete))
    errors = (imputed - complete) / complete.std(0)
    return {"rmse": float(np.sqrt(np.square(errors[removed_mask]).mean()))}


COLUMNS = ["impute", "KNNImputer, standardized", "column means"]
TABLES = [
    Table(
        "imputation",
        ["data", "removed", *COLUMNS],
        [
            [data, removed, *(Job("imputation", data, column, missing) for column in COLUMNS)]
            for removed, missing in (("views", 0.5), ("cells", 0.0))
            for data in ("scene15", "landuse21", "handwritten")
        ],
        ("rmse",),
        seeds=3,
        digits=3,
    )
]
