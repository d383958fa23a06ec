"""The scikit-learn interface that both estimators share."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
import torch.distributed as dist
from sklearn import get_config
from sklearn.base import BaseEstimator, ClusterMixin, TransformerMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils import Tags

from divide_fast.cluster.clustering import ClusteringResult
from divide_fast.data import Array
from divide_fast.data.clusterability import check_clusterable
from divide_fast.data.schema import MatchedInput, Schema
from divide_fast.data.validation import count_missing_cells, is_single_table, validate_training_input
from divide_fast.estimators.config import check_parameters, resolve_config
from divide_fast.estimators.evidence import EvidenceMixin
from divide_fast.estimators.execution_context import limit_other_thread_pools, reset_torch_modes
from divide_fast.estimators.persistence import SamplesNotSavedError, export_estimator, restore_estimator
from divide_fast.estimators.pipeline import run_pipeline
from divide_fast.estimators.training_plan import Method
from divide_fast.impute.output_conversion import complete_views
from divide_fast.ops import resolve_backend
from divide_fast.preprocessing.sentinels import mask_sentinels
from divide_fast.progress import enable_progress
from divide_fast.serialization.format_v2 import SAMPLE_ATTRIBUTES
from divide_fast.serialization.model_file import make_corruption_error, read_model, write_model
from divide_fast.serialization.saved_model import SavedModel

_MIN_THREADED_SAMPLE_COUNT = 64


class MultiViewClusterer(EvidenceMixin, ClusterMixin, TransformerMixin, BaseEstimator):
    """Parameters
    ----------
    n_clusters : int or "auto", default="auto"
        "auto" chooses the number from the data, and gives 1 if `has_clusters_` is False.
    preset : {"auto", "paper"}, default="auto"
        The fast recipe that adapts to the data, or the paper's.
    view_sizes : list of int, optional
        The views' widths, where `Xs` is one 2-D array with the views side by side.
    view_weights : list or dict of float, optional
        Each view's fraction of the embedding, up to a common factor. By default the weights are fitted.
    max_steps : int, optional
        The number of training steps, in place of the preset's. 0 leaves the networks untrained.
    without : collection of str, default=()
        Parts of the recipe to switch off: "preparation", "sentinels", "column_selection", "whitening",
        "mixture_metric", "links", "view_weights", "incomplete_rows", "neighbour_keys", "walk", "prepared_views",
        "graph_readout".
    device : str or torch.device, default="auto"
        Where to fit. "auto" is a GPU if there is one. A fitted model runs on the CPU.
    random_state : int or RandomState, optional
        The same seed gives the same labels, on one machine and thread count.
    checkpoint : path, optional
        A directory in which `fit` keeps its state, and from which it resumes.
    distributed : bool, default=False
        Train one model over torch.distributed's default group. Every rank calls `fit` with all the data.
    verbose : bool, default=False
        Show progress on a terminal.

    Attributes
    ----------
    labels_, confidence_ : arrays of shape (n_samples,)
        Each training sample's cluster, and the probability that it keeps it in a fit on a random subset.
    has_clusters_, cluster_p_value_ : bool and float
        Whether a test on the raw views rejects the hypothesis of a single group, and its p-value.
    stability_ : array of shape (n_clusters,)
        Each cluster's mean Jaccard index with its best match when random subsets are clustered.
    warnings_ : list of str
        The messages that `fit` or `recluster` raised as `ClusteringWarning`.
    embedding_ : array of shape (n_samples, n_components)
    n_clusters_ : int
    k_scores_ : dict
        The evidence for each number of clusters, where that was chosen from the data.
    ids_, batch_ : arrays of shape (n_samples,), or None
        The samples' IDs and batches, in the order of the rows.
    view_names_, view_sizes_, feature_names_, preparation_, n_filled_ : lists with an item per view
        The last two say how the view was prepared, and how many single NaNs were filled.
    sentinels_ : list with a list of floats per view
        The values, such as -999, that were taken for missing cells.
    view_weights_, view_agreement_ : arrays of shape (n_views,)
        A view's fraction of the embedding, and how far its neighborhoods coincide with those of the other views:
        0 by chance, at most 1, and NaN without another view.
    loss_curve_ : array of shape (n_points, 2)
        Steps and mean training loss.
    backend_, device_ : str
        What trained the model.
    """

    _method: ClassVar[type[Method]]

    def __init__(
        self,
        n_clusters: int | str = "auto",
        *,
        preset: str = "auto",
        view_sizes: Sequence[int] | None = None,
        view_weights: Sequence[float] | Mapping[str, float] | None = None,
        max_steps: int | None = None,
        without: Collection[str] = (),
        device: str | torch.device = "auto",
        random_state: int | np.random.RandomState | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        distributed: bool = False,
        verbose: bool = False,
    ) -> None:
        self.n_clusters = n_clusters
        self.preset = preset
        self.view_sizes = view_sizes
        self.view_weights = view_weights
        self.max_steps = max_steps
        self.without = without
        self.device = device
        self.random_state = random_state
        self.checkpoint = checkpoint
        self.distributed = distributed
        self.verbose = verbose

    def fit(self, Xs: Any, y: Any = None, *, mask: Any = None, batch: Any = None) -> Self:
        """Train on the views, and cluster their samples.

        Parameters
        ----------
        Xs : list or dict of views, what `load_views` returns, or one 2-D table split by `view_sizes`
            A view is an array, sparse matrix, tensor or DataFrame whose rows are samples. DataFrames
            are matched by index or by ID column. A missing view is a row of NaN.
        y : ignored
        mask : bool array of shape (n_samples, n_views), optional
            False marks a missing view.
        batch : array of shape (n_samples,), optional
            Each sample's batch, whose effect is removed. A Series is matched by its index.
        """
        parameters = self.get_params()
        check_parameters(parameters)
        data, parsed = validate_training_input(Xs, mask, batch, self.view_sizes)
        with self._isolate():
            check_clusterable(data, self.n_clusters)
            config = resolve_config(parameters)
            result = run_pipeline(self._method, data, config)
        # Nothing is assigned before this point, so a failed fit leaves an earlier one intact.
        self._encoder, self._architecture, self._seed = result.encoder, result.architecture, config.seed
        self._clusterer, self._imputer = result.clusterer, result.imputer
        id_names = sorted({str(column) for columns in parsed.id_columns for column in columns})
        self._schema = Schema.from_data(data, [pca.is_sparse for pca in result.imputer.pcas], id_names)
        self.embedding_, self.ids_, self.loss_curve_ = result.embedding, data.ids, result.loss_curve
        self.batch_ = None if data.batch is None else data.batch.copy()
        self.n_filled_ = [
            count_missing_cells(*pair) for pair in zip(result.data.views, result.data.mask.T, strict=True)
        ]
        self.backend_, self.device_ = resolve_backend(config.device), str(config.device)
        self._data_diagnostics, self.view_agreement_ = result.data_diagnostics, result.data_diagnostics.view_agreement
        self._observed_mask, self._outlier_scores = result.data.mask.copy(), result.outlier_scores
        with self._isolate():
            self._set_clustering(result.clustering)
        self._emit_warnings()
        return self

    def fit_predict(self, Xs: Any, y: Any = None, *, mask: Any = None, batch: Any = None) -> Array:
        """Fit, and return `labels_`."""
        return self.fit(Xs, mask=mask, batch=batch).labels_

    def fit_transform(self, Xs: Any, y: Any = None, *, mask: Any = None, batch: Any = None) -> Array:
        """Fit, and return a copy of `embedding_`."""
        return self._attach_ids(self.fit(Xs, mask=mask, batch=batch).embedding_.copy(), Xs, self.ids_)

    def transform(self, Xs: Any, *, mask: Any = None, batch: Any = None) -> Array:
        """Return one fused embedding per sample, of shape (n_samples, n_components). An absent view may be None."""
        data = self._match_input(Xs, mask, batch).data
        with self._isolate(data.n_samples):
            return self._attach_ids(self._encoder(data), Xs, data.ids)

    def predict(self, Xs: Any, *, mask: Any = None, batch: Any = None) -> Array:
        """Return each sample's cluster."""
        data = self._match_input(Xs, mask, batch).data
        with self._isolate(data.n_samples):
            return self._assigner.predict(self._encoder(data))[0]

    def predict_proba(self, Xs: Any, *, mask: Any = None, batch: Any = None) -> Array:
        """Return each sample's probability of each cluster, of shape (n_samples, n_clusters); see `confidence_`."""
        if sp.issparse(Xs) and self.view_sizes is None:
            # scikit-learn's checks treat an estimator with probabilities for a bare sparse matrix as a classifier.
            raise TypeError("predict_proba takes a sparse matrix in a list of views, as [X], or with view_sizes set")
        data = self._match_input(Xs, mask, batch).data
        with self._isolate(data.n_samples):
            return self._compute_probabilities(self._encoder(data), data)

    def assign(self, embedding: Array) -> Array:
        """Return the cluster probabilities of rows that `transform` returned, as if complete and not outliers."""
        self._check_is_fitted()
        embedding = np.asarray(embedding, np.float32)
        if embedding.shape[1:] != (self._n_features_out,):
            raise ValueError(f"embedding must have {self._n_features_out} columns, got shape {embedding.shape}")
        with self._isolate(len(embedding)):
            return self._compute_probabilities(embedding, None)

    def impute(self, Xs: Any, *, mask: Any = None) -> list[Any]:
        """Return every view complete, in its own units, column order and type.

        Observed values are unchanged. A value of `sentinels_`, or a placeholder row, counts as missing.
        """
        matched = self._match_input(Xs, mask, None)
        with self._isolate(matched.data.n_samples):
            data = mask_sentinels(matched.data, self._encoder.preprocessor.sentinels)
            return complete_views(replace(matched, data=data), self._imputer)

    def recluster(self, n_clusters: int | str, cluster: int | None = None) -> Self:
        """Cluster the training samples into another number of clusters, without training again.

        With `cluster`, only that cluster is split, into `n_clusters` parts. The first part keeps its label, the
        others get the next free labels, and every other sample keeps its own.
        """
        self._check_is_fitted()
        if "embedding_" not in vars(self):
            raise SamplesNotSavedError("recluster")
        check_parameters({"n_clusters": n_clusters})
        with self._isolate():
            if cluster is None:
                self._set_clustering(self._clusterer(self.embedding_, n_clusters, self.has_clusters_ is not False))
                self.n_clusters = n_clusters
            else:
                current = self.embedding_, self._assigner, self.labels_
                self._set_clustering(self._clusterer.split_cluster(*current, cluster, n_clusters))
        self._emit_warnings()
        return self

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the names of the columns of `transform`. `input_features` is only validated."""
        self._check_is_fitted()
        if input_features is not None:
            if "feature_names_in_" in vars(self) and not np.array_equal(input_features, self.feature_names_in_):
                raise ValueError("input_features is not equal to feature_names_in_")
            if len(input_features) != self.n_features_in_:
                raise ValueError(
                    f"input_features should have length equal to {self.n_features_in_}, got {len(input_features)}"
                )
        return np.array([f"{type(self).__name__.lower()}{index}" for index in range(self._n_features_out)], object)

    def save(self, path: str | os.PathLike[str], include_samples: bool = False) -> None:
        """Write the fitted model to one safetensors file, atomically.

        The file holds no ID and no vector of a single sample, unless `include_samples` adds what `labels_`,
        `confidence_`, `embedding_`, `ids_` and `recluster` need.
        """
        self._check_is_fitted()
        write_model(path, export_estimator(self, include_samples))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a model that `save` wrote."""
        return cls._restore(read_model(path), path)

    @classmethod
    def _restore(cls, model: SavedModel, path: str | os.PathLike[str]) -> Self:
        if model.method != cls._method.name:
            raise ValueError(f"{path} holds a {model.method} model, not a {cls._method.name} one")
        try:
            with reset_torch_modes():
                return restore_estimator(cls, model)
        except (KeyError, TypeError, RuntimeError) as error:
            raise make_corruption_error(path, error) from None

    def _set_clustering(self, clustering: ClusteringResult) -> None:
        self._assigner, self.labels_, self.k_scores_ = clustering.assigner, clustering.labels, clustering.k_scores
        self._set_derived_attributes()
        self._diagnose_clusters(clustering.confidence)

    def _set_derived_attributes(self) -> None:
        schema, preprocessor = self._schema, self._encoder.preprocessor
        self.view_names_, self.view_sizes_ = schema.view_names, schema.feature_counts
        self.feature_names_, self.n_features_in_ = schema.get_readable_names(), sum(schema.feature_counts)
        self.__dict__.pop("feature_names_in_", None)
        if all(self.feature_names_):
            self.feature_names_in_ = np.array([name for names in self.feature_names_ for name in names or ()], object)
        self.view_weights_ = preprocessor.weights**2 / (preprocessor.weights**2).sum()
        self.preparation_ = [str(projection) for projection in preprocessor.projections]
        self.sentinels_ = [sentinels.values.tolist() for sentinels in preprocessor.sentinels]
        self.sentinels_ = self.sentinels_ or [[] for _ in schema.view_names]
        diagnostics = self._data_diagnostics
        self.has_clusters_ = None if diagnostics is None else diagnostics.has_clusters
        self.cluster_p_value_ = None if diagnostics is None else diagnostics.cluster_p_value
        self.n_clusters_, self._n_features_out = self._assigner.cluster_count, self._assigner.anchors.shape[1]

    def _check_is_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"this {type(self).__name__} instance is not fitted yet; call fit first")

    def _match_input(self, Xs: Any, mask: Any, batch: Any) -> MatchedInput:
        self._check_is_fitted()
        return self._schema.match_input(Xs, mask, batch, type(self).__name__)

    @contextmanager
    def _isolate(self, sample_count: int | None = None) -> Iterator[None]:
        """Set the torch modes, thread limits and progress display of a call on `sample_count` samples."""
        is_small = sample_count is not None and sample_count < _MIN_THREADED_SAMPLE_COUNT
        is_verbose = (
            self.verbose and not is_small and not (self.distributed and dist.is_initialized() and dist.get_rank())
        )
        with (
            reset_torch_modes(),
            nullcontext() if is_small else limit_other_thread_pools(),
            enable_progress(is_verbose),
        ):
            yield

    def _attach_ids(self, embedding: Array, Xs: Any, ids: Array | None) -> Any:
        """Index pandas output by `ids`, since `set_output` takes an index only from a single input DataFrame."""
        output = getattr(self, "_sklearn_output_config", {}).get("transform") or get_config()["transform_output"]
        return pd.DataFrame(embedding, ids) if output == "pandas" and not is_single_table(Xs) else embedding

    def __getattr__(self, name: str) -> Any:
        if name in SAMPLE_ATTRIBUTES and self.__sklearn_is_fitted__():
            raise SamplesNotSavedError(name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}", name=name, obj=self)

    def __sklearn_is_fitted__(self) -> bool:
        return "_assigner" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float32"]
        return tags
