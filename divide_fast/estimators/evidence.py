"""The estimators' access to the diagnostics: scores, calibrated probabilities and warnings."""

import warnings
from abc import abstractmethod
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from divide_fast.batch_correction import check_batch_argument, find_batch_warnings
from divide_fast.cluster.assignment import ClusterAssigner
from divide_fast.data import Array, MultiViewData
from divide_fast.data.schema import MatchedInput
from divide_fast.diagnostics import ClusterDiagnostics, ClusteringWarning, DataDiagnostics, find_warnings
from divide_fast.diagnostics.resampling import resample_clusters
from divide_fast.embedding.encoder import Encoder
from divide_fast.preprocessing.sentinels import describe_sentinels, mask_sentinels


class EvidenceMixin:
    """A model from a file of format 1 has None for both diagnostics, and keeps its uncalibrated probabilities."""

    _assigner: ClusterAssigner
    _cluster_diagnostics: ClusterDiagnostics | None
    _data_diagnostics: DataDiagnostics | None
    _encoder: Encoder
    _observed_mask: Array
    _outlier_scores: Array
    _seed: int
    batch_: Array | None
    embedding_: Array
    labels_: Array
    view_names_: list[str]

    @abstractmethod
    def _match_input(self, Xs: Any, mask: Any, batch: Any) -> MatchedInput: ...

    @abstractmethod
    def _isolate(self, sample_count: int | None = None) -> AbstractContextManager[None]: ...

    def score_samples(self, Xs: Any, *, mask: Any = None, batch: Any = None) -> Array:
        """Return each sample's conformal p-value for belonging with the training data. Outliers have small values.

        New samples from the training distribution fall below 0.05 about 5% of the time; training samples, less often.
        """
        data = self._match_input(Xs, mask, batch).data
        diagnostics = self._get_data_diagnostics("score_samples")
        with self._isolate(data.n_samples):
            return diagnostics.outlier_model.compute_p_values(self._score_outliers(diagnostics, data)[1])

    def score(self, Xs: Any, y: Any = None, *, mask: Any = None, batch: Any = None) -> float:
        """Return how well the predicted clusters separate these samples: at most 1, and 0 for a single cluster.

        It is the silhouette times the modularity, measured in the raw views' principal components, so it compares
        models with any parameters. `y` is ignored.
        """
        data = self._match_input(Xs, mask, batch).data
        diagnostics = self._get_data_diagnostics("score")
        with self._isolate(data.n_samples):
            labels = self._assigner.predict(self._encoder(data))[0]
            data = mask_sentinels(data, self._encoder.preprocessor.sentinels)
            return diagnostics.score_labels(data.views, data.mask, labels, data.batch)

    def _predict_samples(self, Xs: Any) -> tuple[Array, Array, Array, Array | None]:
        """Return the labels, confidence, embedding and `score_samples` (None for format 1) from one pass."""
        data = self._match_input(Xs, None, None).data
        with self._isolate(data.n_samples):
            embedding = self._encoder(data)
            labels, top_probability = self._assigner.predict(embedding)
            if self._data_diagnostics is None or self._cluster_diagnostics is None:
                return labels, top_probability, embedding, None
            mask, scores = self._score_outliers(self._data_diagnostics, data)
            confidence = self._cluster_diagnostics.compute_confidence(embedding, labels, mask, scores)
            return labels, confidence, embedding, self._data_diagnostics.outlier_model.compute_p_values(scores)

    def _get_data_diagnostics(self, method_name: str) -> DataDiagnostics:
        if self._data_diagnostics is None:
            raise ValueError(f"{method_name} needs state that a model fitted with format 1 lacks; fit the model again")
        return self._data_diagnostics

    def _score_outliers(self, diagnostics: DataDiagnostics, data: MultiViewData) -> tuple[Array, Array]:
        """Return the observed mask without the views that hold only sentinels, and the outlier scores."""
        check_batch_argument(self._encoder.preprocessor.batch_corrector, data.batch)
        data = mask_sentinels(data, self._encoder.preprocessor.sentinels)
        return data.mask, diagnostics.compute_outlier_scores(data.views, data.mask, data.batch)

    def _compute_probabilities(self, embedding: Array, data: MultiViewData | None) -> Array:
        """Return calibrated probabilities. Without `data`, each sample counts as complete and as no outlier."""
        if self._data_diagnostics is None or self._cluster_diagnostics is None:
            return self._assigner.predict_proba(embedding)
        mask, scores = np.ones((len(embedding), 1), bool), np.zeros(len(embedding))
        if data is not None:
            mask, scores = self._score_outliers(self._data_diagnostics, data)
        labels = self._assigner.predict(embedding)[0]
        confidence = self._cluster_diagnostics.compute_confidence(embedding, labels, mask, scores)
        return self._cluster_diagnostics.compute_probabilities(embedding, labels, confidence)

    def _diagnose_clusters(self, top_probability: Array) -> None:
        """Set the attributes that depend on `labels_`. `top_probability` is the assigner's own for each label."""
        if self._data_diagnostics is None:
            self.confidence_ = top_probability
            self.stability_ = resample_clusters(self.embedding_, self.labels_, self._seed)[0]
            return
        per_sample = self.embedding_, self.labels_, self._observed_mask, self._outlier_scores
        self._cluster_diagnostics = ClusterDiagnostics.fit(*per_sample, self._seed, self._data_diagnostics.has_clusters)
        self.confidence_ = self._cluster_diagnostics.compute_confidence(*per_sample)
        self.stability_ = self._cluster_diagnostics.stability
        self.warnings_ = [
            *find_warnings(self._data_diagnostics.has_clusters, self.labels_, self._observed_mask, self.view_names_),
            *describe_sentinels(self._encoder.preprocessor.sentinels, self.view_names_),
        ]
        if (corrector := self._encoder.preprocessor.batch_corrector) is not None and self.batch_ is not None:
            self.warnings_ += find_batch_warnings(
                self.labels_,
                self.batch_,
                has_batch_effects=corrector.has_batch_effects,
                has_clusters=self._data_diagnostics.has_clusters,
                embedding=self.embedding_,
            )

    def _emit_warnings(self) -> None:
        """Warn the caller of a public method of each message in `warnings_`."""
        for message in self.warnings_:
            warnings.warn(message, ClusteringWarning, stacklevel=3)
