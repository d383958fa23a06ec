"""The stages of `fit`, from validated data to the fitted components."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from divide_fast.cluster.clustering import Clusterer, ClusteringResult
from divide_fast.data import Array, MultiViewData, sample_rows_per_view
from divide_fast.data.fingerprint import compute_fingerprint
from divide_fast.data.validation import select_rows
from divide_fast.diagnostics import DataDiagnostics
from divide_fast.embedding.encoder import Encoder, embed_views
from divide_fast.embedding.fusion import Fusion
from divide_fast.embedding.ridge_imputer import RidgeViewImputer
from divide_fast.embedding.training_benefit import (
    can_memorize_samples,
    compute_preprocessed_weight,
    estimate_training_benefit,
)
from divide_fast.estimators.config import PARTS, FitConfig, resolve_view_weights
from divide_fast.estimators.training_plan import Method
from divide_fast.impute.imputer import Imputer
from divide_fast.linalg.neighbors import find_multiview_neighbors
from divide_fast.models.network import Network
from divide_fast.preprocessing.preprocessor import Preprocessor
from divide_fast.preprocessing.recipe import fit_preprocessor
from divide_fast.preprocessing.sentinels import mask_sentinels
from divide_fast.progress import show_stage
from divide_fast.tensors import CPU, apply_view_weights, to_array, to_tensor
from divide_fast.training.devices import get_compute_dtype
from divide_fast.training.loop import Trainer
from divide_fast.training.optimizer import Optimizer
from divide_fast.training.samples import Samples

RECIPE_VERSION = 5
MAX_DENSE_GIB = 4
MAX_FUSION_ROWS = 4096
KEY_NEIGHBOR_COUNT = 5


@dataclass(frozen=True)
class TrainingSet:
    """The preprocessed views and observed mask of the rows that training sees."""

    views: list[Tensor]
    mask: Array


@dataclass(frozen=True)
class FitResult:
    encoder: Encoder
    architecture: dict[str, Any]
    loss_curve: Array
    embedding: Array
    clusterer: Clusterer
    clustering: ClusteringResult
    imputer: Imputer
    data: MultiViewData
    """The training data, with NaN for each sentinel."""
    data_diagnostics: DataDiagnostics
    outlier_scores: Array


def run_pipeline(method_type: type[Method], data: MultiViewData, config: FitConfig) -> FitResult:
    weights = resolve_view_weights(config, data.view_names)
    claim_checkpoint(method_type.name, data, config, weights)
    sample_rows = sample_rows_per_view(data.mask, config.seed, config.max_sample_count)
    preprocessor = fit_preprocessing(data, sample_rows, weights, config)
    data = mask_sentinels(data, preprocessor.sentinels)
    selected_columns = [projection.selected_columns for projection in preprocessor.projections]
    diagnostics = DataDiagnostics.fit(data.views, data.mask, config.seed, data.batch, selected_columns)
    outlier_scores = diagnostics.compute_outlier_scores(data.views, data.mask, data.batch, config.device)
    training_set = make_training_set(data, sample_rows, preprocessor, config)
    fusion, training_benefit = plan_fusion(training_set, preprocessor, config)
    without = set(PARTS) - config.parts
    method = method_type(training_set.mask, config.is_paper_preset, without, config.max_steps, training_benefit)
    network, loss_curve = train_network(method, training_set, preprocessor, config)
    encoder = complete_encoder(Encoder(preprocessor, network, fusion), training_set, config)
    embedding = encoder(data, config.device)
    network.to(CPU)
    clusterer = Clusterer(data.mask.all(1), "graph_readout" in config.parts, config.seed)
    clustering = clusterer(embedding, config.n_clusters, diagnostics.has_clusters, config.device)
    imputer = Imputer.fit(data, sample_rows, config.seed)
    return FitResult(
        encoder,
        method.architecture(),
        loss_curve,
        embedding,
        clusterer,
        clustering,
        imputer,
        data,
        diagnostics,
        outlier_scores,
    )


def claim_checkpoint(method_name: str, data: MultiViewData, config: FitConfig, weights: Array | None) -> None:
    """Record this fit's identity in the checkpoint directory, or raise if that belongs to another fit or recipe."""
    if not config.checkpoint:
        return
    stored = config.checkpoint.stored_identity()
    if stored and (version := stored.get("the recipe version", 1)) != RECIPE_VERSION:
        raise ValueError(
            f"{config.checkpoint.path} was written by another release, with recipe version {version}. This release "
            f"has version {RECIPE_VERSION}, which preprocesses and trains differently, so it cannot resume that fit. "
            "Remove the checkpoint or use another directory"
        )
    settings: dict[str, Any] = {"preset": config.preset, "max_steps": config.max_steps, "random_state": config.seed}
    settings["without"] = sorted(set(PARTS) - config.parts)
    settings["view_weights"] = None if weights is None else weights.tolist()
    identity = {"the recipe version": RECIPE_VERSION, "the method": method_name, **settings}
    config.checkpoint.claim(identity | compute_fingerprint(data))


def fit_preprocessing(data: MultiViewData, rows: Array, weights: Array | None, config: FitConfig) -> Preprocessor:
    if "preparation" in config.parts:
        return fit_preprocessor(data, rows, config.parts, weights, config.seed, config.device)
    row_count = data.n_samples if config.is_paper_preset else len(rows)
    required_gib = 4 * row_count * sum(view.shape[1] for view in data.views) / 2**30
    if required_gib > MAX_DENSE_GIB:
        raise ValueError(
            f"dense standardized views would take {required_gib:.1f} GiB, and the limit is {MAX_DENSE_GIB} GiB. "
            "Use preset='auto' and without=(), which reduce the views first"
        )
    preprocessor = Preprocessor.fit_standardization(data, rows, config.device)
    preprocessor = preprocessor.fit_batch_corrector(data, config.seed, CPU)
    return preprocessor if weights is None else replace(preprocessor, weights=weights)


def make_training_set(data: MultiViewData, rows: Array, preprocessor: Preprocessor, config: FitConfig) -> TrainingSet:
    uses_all_rows = config.is_paper_preset or len(rows) == data.n_samples
    subset = preprocessor.mask_uninformative(data if uses_all_rows else select_rows(data, rows))
    # Unreduced views may not fit on a GPU, so they stay on the host, where the sampler decides.
    return TrainingSet(preprocessor(subset, config.device if "preparation" in config.parts else CPU), subset.mask)


def plan_fusion(training_set: TrainingSet, preprocessor: Preprocessor, config: FitConfig) -> tuple[Fusion, float]:
    """Return the fusion, still without its components, and the expected benefit of training."""
    if not {"prepared_views", "preparation"} <= config.parts:
        return Fusion(preprocessor.weights), 1.0
    views, mask = training_set.views, training_set.mask
    view_imputer = RidgeViewImputer.fit(views, mask, preprocessor.weights, config.seed)
    benefit = estimate_training_benefit(views, mask, view_imputer, config.seed)
    preprocessed_weight = compute_preprocessed_weight(preprocessor, len(mask), benefit)
    return Fusion(preprocessor.weights, view_imputer, preprocessed_weight), benefit


def train_network(
    method: Method, training_set: TrainingSet, preprocessor: Preprocessor, config: FitConfig
) -> tuple[Network, Array]:
    """Return the trained network, on the fit's device, and its loss curve."""
    network = method.build(preprocessor, method.architecture(), config.seed).to(config.device)
    plan = method.plan(network)
    dtype = get_compute_dtype(config.device)
    neighbor_indices = None
    if "neighbour_keys" in config.parts and can_memorize_samples(preprocessor, training_set.mask):
        with show_stage("finding neighbors"):
            views = apply_view_weights(training_set.views, preprocessor.weights)
            observed = to_tensor(training_set.mask, views[0].device)
            neighbor_indices = to_array(find_multiview_neighbors(views, KEY_NEIGHBOR_COUNT, observed))
    inputs = preprocessor.to_network_inputs(training_set.views, network.feature_counts)
    samples = Samples(inputs, training_set.mask, neighbor_indices, config.device, dtype, plan.input_noise)
    optimizer = Optimizer(network, dtype, plan.betas, plan.epsilon, plan.momentum)
    trainer = Trainer(network, optimizer, samples, plan.stages, config.seed, config.group)
    method.run(trainer, config.checkpoint, config.verbose)
    optimizer.release()
    return network, summarize_losses(trainer.losses)


def complete_encoder(encoder: Encoder, training_set: TrainingSet, config: FitConfig) -> Encoder:
    """Check the learned embedding and, except in the paper preset, fit the fusion's components."""
    rows = sample_rows_per_view(training_set.mask, config.seed, 256 if config.is_paper_preset else MAX_FUSION_ROWS)
    views = [x[to_tensor(rows, x.device)].to(config.device) for x in training_set.views]
    mask = training_set.mask[rows]
    inputs = encoder.preprocessor.to_network_inputs(views, encoder.network.feature_counts)
    learned = embed_views(encoder.network, inputs, mask)
    check_learned_embedding(torch.hstack(learned), torch.hstack(views))
    if config.is_paper_preset:
        return encoder
    return replace(encoder, fusion=encoder.fusion.fit_components(learned, views, mask, config.seed))


def check_learned_embedding(learned: Tensor, inputs: Tensor) -> None:
    if not learned.isfinite().all():
        raise RuntimeError("training diverged: the embedding is not finite")
    if (inputs != inputs[0]).any() and (learned - learned[0]).abs().max() < 1e-6:
        raise RuntimeError("training collapsed: every sample has the same embedding")


def summarize_losses(losses: Tensor) -> Array:
    """Return up to 200 rows of (step, mean loss since the previous row)."""
    chunks = np.array_split(losses.cpu().numpy(), min(len(losses), 200)) if len(losses) else []
    return np.column_stack([np.cumsum([len(chunk) for chunk in chunks]), [chunk.mean() for chunk in chunks]])
