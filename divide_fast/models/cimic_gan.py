"""CIMIC-GAN: autoencoders made consistent across views, whose decoders then generate the missing ones."""

from collections.abc import Sequence
from itertools import combinations, permutations, repeat
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from divide_fast.models.mlp import MLP, Application, run_mlps
from divide_fast.models.network import Batch, Network, drop_complete_mask, sum_masked_means
from divide_fast.ops.row_errors import compute_cosine_errors, compute_mean_squared_errors
from divide_fast.ops.rows import normalize_rows

ENTROPY_WEIGHT = 9


class CimicNetwork(Network):
    """Per view an autoencoder, a target encoder and a discriminator; per ordered pair of views a predictor.

    With `softmax`, latents are distributions and mutual information aligns them, as in the paper.
    Otherwise the random-walk loss does.
    """

    consistency_weight = 1.0
    reconstruction_weight = 0.1
    prediction_weight = 0.1
    adversarial_weight = 0.01

    def __init__(
        self,
        feature_counts: Sequence[int],
        weights: Sequence[float],
        generator: torch.Generator,
        hidden: Sequence[int],
        latent: int,
        dropout: float,
        softmax: bool,
    ) -> None:
        super().__init__(feature_counts, weights)
        self.softmax = softmax
        self.create_target_encoders(
            [MLP([width, *hidden, latent], generator, dropout, not softmax) for width in feature_counts]
        )
        decoder_hidden = hidden if softmax else hidden[:1]
        self.decoders: Any = nn.ModuleList(MLP([latent, *decoder_hidden, width], generator) for width in feature_counts)
        self.discriminators: Any = nn.ModuleList(MLP([width, 2 * latent, 1], generator) for width in feature_counts)
        self.predictors: Any = nn.ModuleDict(
            {f"{v}>{u}": MLP([latent, 2 * latent, latent], generator) for v, u in permutations(self.views, 2)}
        )

    def _to_latent(self, output: Tensor) -> Tensor:
        return output.softmax(-1) if self.softmax else output

    def _compute_reconstruction_loss(self, batch: Batch, outputs: Sequence[Tensor], weight: float = 1.0) -> Tensor:
        return sum_masked_means(compute_mean_squared_errors(outputs, batch.views), batch.mask, weight)

    def _compute_prediction_loss(self, batch: Batch, predictions: Sequence[Tensor], keys: Sequence[Tensor]) -> Tensor:
        """The mean squared distance between the normalized predictions and keys, summed over the target views."""
        targets, pair_mask = [keys[u] for _, u in self.list_view_pairs()], self.get_pair_mask(batch)
        errors = compute_cosine_errors([self._to_latent(x) for x in predictions], targets)
        mask = None if pair_mask is None else pair_mask[:, 1:].flatten(0, 1)
        return sum_masked_means(errors, mask, self.prediction_weight / (len(keys) - 1))

    def compute_loss(self, batch: Batch, steps: int) -> Tensor:
        """Steps 1 and 3: consistency, reconstruction and prediction."""
        masks, view_count = batch.view_masks, len(self.views)
        latents, keys = ([self._to_latent(x) for x in outputs] for outputs in self.encode_batch(batch))
        # Each decoder precedes its view's predictors, so that consecutive MLPs give the threads equal loads.
        applications = [
            Application(self.decoders[u] if v == u else self.predictors[f"{v}>{u}"], latents[v], masks[v])
            for u in self.views
            for v in (u, *self.get_other_views(u))
        ]
        predictions = list(run_mlps(applications, batch.workspace))
        total = self._compute_reconstruction_loss(batch, predictions[::view_count], self.reconstruction_weight)
        del predictions[::view_count]
        if predictions:
            total = total + self._compute_prediction_loss(batch, predictions, keys)

        if not self.softmax:
            queries = [[latents[v] for v in (u, *self.get_other_views(u))] for u in self.views]
            return total + self.compute_contrastive_loss(batch, queries, keys, steps)
        for v, u in list(combinations(self.views, 2)) or [(0, 0)]:
            paired = None if batch.mask is None else batch.mask[v] & batch.mask[u]
            total = total + self.consistency_weight * compute_mutual_information_loss(latents[v], latents[u], paired)
        return total

    def compute_adversarial_loss(self, batch: Batch) -> Tensor:
        """Step 2: each decoder reconstructs its view where it is observed and generates it elsewhere, against a
        least-squares discriminator. One backward pass trains both sides. The encoders stay as they are."""
        mask, workspace = batch.mask, batch.workspace
        assert mask is not None, "this stage trains on incomplete rows"
        with torch.no_grad():
            outputs = run_mlps(map(Application, self.online, batch.views, batch.view_masks), workspace)
            latents = self._to_latent(torch.stack([*outputs]))
            view_weights = torch.stack([mask[v].float() * self.weights[v] for v in self.views])[..., None]
            mean_latent = (latents * view_weights).sum(0) / view_weights.sum(0).clamp_min(1e-12)
            sources = torch.where(mask[..., None], latents, mean_latent.to(latents.dtype))
        generated = run_mlps(map(Application, self.decoders, sources, repeat(None)), workspace)

        def discriminate(fakes: Sequence[Tensor], frozen: bool) -> Sequence[Tensor]:
            # Real and generated rows share a batch, or normalization would erase the difference between them.
            inputs = map(torch.cat, zip(batch.views, fakes, strict=True))
            masks = F.pad(mask, (0, mask.shape[1]), value=True)
            scores = run_mlps(map(Application, self.discriminators, inputs, masks), workspace, frozen)
            return torch.stack([*scores]).float().view(len(fakes), 2, -1).unbind(1)

        real_scores, fake_scores = discriminate([x.detach() for x in generated], frozen=False)
        discriminator_loss = sum_masked_means((real_scores - 1).square(), mask)
        discriminator_loss = discriminator_loss + sum_masked_means((fake_scores + 1).square(), None)
        generator_loss = sum_masked_means(discriminate(generated, frozen=True)[1].square(), None)
        reconstruction_loss = self._compute_reconstruction_loss(batch, generated)
        return reconstruction_loss + discriminator_loss + self.adversarial_weight * generator_loss

    def generate(self, views: Sequence[Tensor], mask: Tensor) -> list[Tensor]:
        """The views, with each missing one decoded from the latents of the others."""
        latents = [self._to_latent(x) for x in self.infer_observed(self.online, views, mask)]
        return self.impute_rows(views, lambda v, u, rows: self.decoders[u].infer(latents[v], rows), mask)

    def embed(self, views: Sequence[Tensor], mask: Tensor) -> list[Tensor]:
        """Each view's latent; a missing one comes from the predictors."""
        partial_mask = drop_complete_mask(mask)
        observed_latents = [self._to_latent(x) for x in self.infer_observed(self.online, views, partial_mask)]

        def predict(v: int, u: int, rows: Tensor) -> Tensor:
            return self._to_latent(self.predictors[f"{v}>{u}"].infer(observed_latents[v], rows))

        latents = self.impute_rows(observed_latents, predict, partial_mask)
        return latents if self.softmax else [normalize_rows(latent) for latent in latents]


def compute_mutual_information_loss(left: Tensor, right: Tensor, paired: Tensor | None) -> Tensor:
    """-(I + 9 (H1 + H2)) of the symmetrized joint distribution; 0 without a pair."""
    joint = (left.float() if paired is None else left.float() * paired[:, None]).T @ right.float()
    joint = joint + joint.T
    joint = joint / joint.sum().clamp_min(1e-12)
    marginal = joint.sum(1)
    plogp = [(p * p.clamp_min(1e-16).log()).sum() for p in (joint, marginal)]
    return 2 * (ENTROPY_WEIGHT + 1) * plogp[1] - plogp[0]
