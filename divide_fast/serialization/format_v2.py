"""Formats 2 and 3: a `SavedModel` as compressed JSON in the tensor "model", its arrays as tensors, and a checksum.

The names of RECORD_TYPES, of their fields and of the attributes below are stored. Changing one needs a new format
version and a migration.
"""

import json
import zlib
from collections.abc import Mapping
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np

from divide_fast.batch_correction.alignment import BatchReference, BatchTransform
from divide_fast.batch_correction.corrector import BatchCorrector
from divide_fast.cluster.assignment import ClusterAssigner
from divide_fast.cluster.clustering import Clusterer
from divide_fast.data import Array
from divide_fast.data.schema import Schema
from divide_fast.diagnostics import ClusterDiagnostics, DataDiagnostics
from divide_fast.diagnostics.outliers import OutlierModel, ViewOutlierModel
from divide_fast.diagnostics.view_space import DenseColumnScaler, SparseColumnScaler, ViewSpace
from divide_fast.embedding.fusion import Fusion
from divide_fast.embedding.prototypes import ViewPrototypes
from divide_fast.embedding.ridge_imputer import RidgeViewImputer
from divide_fast.impute.imputer import Imputer
from divide_fast.impute.local_gaussian import LocalGaussian
from divide_fast.impute.view_pca import ViewPCA
from divide_fast.impute.view_regression import ViewRegression
from divide_fast.preprocessing.preprocessor import Preprocessor, ViewProjection
from divide_fast.preprocessing.scalers import AdjacencyNormalizer, DenseScaler, TfidfScaler
from divide_fast.preprocessing.sentinels import Sentinels
from divide_fast.serialization.codec import decode_value, encode_value
from divide_fast.serialization.saved_model import SavedModel

RECORD_TYPES: dict[str, Any] = {
    record_type.__name__: record_type
    for record_type in (
        AdjacencyNormalizer,
        BatchCorrector,
        BatchReference,
        BatchTransform,
        ClusterAssigner,
        ClusterDiagnostics,
        Clusterer,
        DataDiagnostics,
        DenseColumnScaler,
        DenseScaler,
        Fusion,
        Imputer,
        LocalGaussian,
        OutlierModel,
        Preprocessor,
        RidgeViewImputer,
        SavedModel,
        Schema,
        Sentinels,
        SparseColumnScaler,
        TfidfScaler,
        ViewOutlierModel,
        ViewPCA,
        ViewProjection,
        ViewPrototypes,
        ViewRegression,
        ViewSpace,
    )
}
"""The only classes that a file can name."""

MODEL_ATTRIBUTES = (
    "_architecture",
    "_assigner",
    "_cluster_diagnostics",
    "_data_diagnostics",
    "_imputer",
    "_schema",
    "_seed",
    "backend_",
    "device_",
    "k_scores_",
    "loss_curve_",
    "n_filled_",
    "stability_",
    "view_agreement_",
    "warnings_",
)
"""The estimator's attributes that every file stores. None holds an ID or a vector of a single sample."""

SAMPLE_ATTRIBUTES = (
    "_clusterer",
    "_observed_mask",
    "_outlier_scores",
    "batch_",
    "confidence_",
    "embedding_",
    "ids_",
    "labels_",
)
"""The estimator's attributes that a file stores with `include_samples=True`."""

FIELDS_ADDED_IN_V3: dict[str, dict[str, Any]] = {"Sentinels": {"placeholder": None}}
"""The fields that format 2 lacks, by record type, with the values under which its models predict as they did."""


def encode_model(model: SavedModel) -> dict[str, Array]:
    tensors: dict[str, Array] = {}
    document = json.dumps(encode_value(model, "model", tensors, _encode_record))
    return tensors | {"model": np.frombuffer(zlib.compress(document.encode(), 1), np.uint8)}


def decode_model(tensors: Mapping[str, Array], version: int) -> SavedModel:
    document = json.loads(zlib.decompress(tensors["model"].tobytes()))
    return decode_value(document, tensors, partial(_decode_record, FIELDS_ADDED_IN_V3 if version == 2 else {}))


def _encode_record(record: Any) -> tuple[str, dict[str, Any]]:
    if RECORD_TYPES.get(type_name := type(record).__name__) is not type(record):
        raise TypeError(f"{type_name} is not among the RECORD_TYPES")
    return type_name, {field.name: getattr(record, field.name) for field in fields(record)}


def _decode_record(added_fields: dict[str, dict[str, Any]], type_name: str, values: dict[str, Any]) -> Any:
    record_type, values = RECORD_TYPES[type_name], added_fields.get(type_name, {}) | values
    return record_type(**{field.name: values[field.name] for field in fields(record_type)})
