"""Migration from format 1, whose header holds the model as JSON. Its stored names never change."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from divide_fast.cluster.assignment import ClusterAssigner
from divide_fast.cluster.clustering import Clusterer
from divide_fast.data import Array
from divide_fast.data.schema import Schema
from divide_fast.diagnostics.resampling import resample_clusters
from divide_fast.embedding.fusion import Fusion
from divide_fast.embedding.ridge_imputer import RidgeViewImputer
from divide_fast.impute.imputer import Imputer
from divide_fast.impute.view_pca import ViewPCA
from divide_fast.impute.view_regression import ViewRegression
from divide_fast.preprocessing.preprocessor import Preprocessor, ViewProjection
from divide_fast.preprocessing.scalers import AdjacencyNormalizer, DenseScaler, TfidfScaler
from divide_fast.serialization.codec import decode_value
from divide_fast.serialization.saved_model import SavedModel

type _Fields = dict[str, Any]


def _migrate_view_pca(f: _Fields) -> ViewPCA:
    if (scaler := f["scaler"]) is None:
        std = np.full(len(f["mean"]), f["size"])
        return ViewPCA(f["mean"], std, f["low"], f["high"], f["axes"], nonzeros_per_row=f["filled"])
    std = np.divide(f["size"], scaler.scale, where=scaler.scale > 0, out=np.zeros(len(scaler.scale)))
    return ViewPCA(scaler.center, std, f["low"], f["high"], f["axes"])


def _migrate_imputer(f: _Fields) -> Imputer:
    code_sizes = [pca.code_size for pca in f["codes"]]
    regression = ViewRegression(code_sizes, f["covariance"], f["landmarks"], f["coefficients"])
    return Imputer(f["codes"], np.ones(sum(code_sizes), np.float32), regression, cell_model=None)


# Each stored record type, from its stored fields `f`.
_MIGRATIONS: dict[str, Callable[[_Fields], Any]] = {
    "Clustering": lambda f: Clusterer(f["complete"], f["graph"], f["seed"]),
    "Counts": lambda f: TfidfScaler(f["weights"]),
    "Fusion": lambda f: Fusion(f["weights"], f["joining"], f["trust"], f["axes"]),
    "Imputer": _migrate_imputer,
    "Joining": lambda f: RidgeViewImputer(f["weights"], f["fills"]),
    "Links": lambda f: AdjacencyNormalizer(),
    "Measurements": lambda f: DenseScaler(f["low"], f["high"], f["shares"], f["root"], f["centre"], f["scale"]),
    "Preparation": lambda f: Preprocessor(f["maps"], f["weights"]),
    "Readout": lambda f: ClusterAssigner(f["anchors"], f["memberships"], f["count"], f["spread"]),
    "Schema": lambda f: (f["view_names"], f["feature_names"], f["widths"]),
    "ViewCode": _migrate_view_pca,
    "ViewMap": lambda f: ViewProjection(f["scaler"], f["axes"], f["centre"], f["softness"]),
}


def decode_model(metadata: Mapping[str, str], tensors: Mapping[str, Array]) -> SavedModel:
    content = decode_value(json.loads(metadata["model"]), tensors, lambda name, fields: _MIGRATIONS[name](fields))
    view_names, feature_names, feature_counts = content["schema"]
    is_sparse = [pca.is_sparse for pca in content["imputer"].pcas]
    return SavedModel(
        method=content["method"],
        parameters=content["parameters"],
        encoder={"preprocessor": content["preparation"], "fusion": content["fusion"]},
        network=content["network"],
        attributes={
            "_architecture": content["architecture"],
            "_assigner": content["readout"],
            "_cluster_diagnostics": None,
            "_data_diagnostics": None,
            "_imputer": content["imputer"],
            "_schema": Schema(view_names, feature_names, feature_counts, is_sparse, id_names=[], hashed_views=[]),
            "_seed": content["clustering"].seed,
            "backend_": content["backend"],
            "device_": content["device"],
            "k_scores_": content["k_scores"],
            "loss_curve_": content["loss_curve"],
            "n_filled_": content["n_filled"],
            "stability_": resample_clusters(content["embedding"], content["labels"], content["clustering"].seed)[0],
            "view_agreement_": content["view_agreement"],
            "warnings_": [],
        },
        sample_attributes={
            "_clusterer": content["clustering"],
            "_observed_mask": None,
            "_outlier_scores": None,
            "batch_": None,
            "confidence_": content["confidence"],
            "embedding_": content["embedding"],
            "ids_": content["ids"],
            "labels_": content["labels"],
        },
    )
