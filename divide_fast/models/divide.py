"""DIVIDE: decoupled contrastive learning with high-order random walks (Lu et al., AAAI 2024)."""

from collections.abc import Sequence
from itertools import islice, permutations
from typing import Any

import torch
from torch import Tensor, nn

from divide_fast.models.mlp import MLP, Application, Perceptron, run_mlps
from divide_fast.models.network import PAPER_SIGMA, Batch, Network, drop_complete_mask
from divide_fast.ops.rows import normalize_rows


class DivideNetwork(Network):
    """An online and a target encoder per view, and a decoder per ordered pair of views."""

    def __init__(
        self,
        feature_counts: Sequence[int],
        weights: Sequence[float],
        generator: torch.Generator,
        hidden: Sequence[int],
        latent: int,
        decoder: int,
        dropout: float,
        plain_decoders: bool,
    ) -> None:
        super().__init__(feature_counts, weights)
        self.create_target_encoders(
            [MLP([width, *hidden, latent], generator, dropout, normalize_output=True) for width in feature_counts]
        )
        decoder_class = Perceptron if plain_decoders else MLP
        self.decoders: Any = nn.ModuleDict(
            {f"{v}>{u}": decoder_class([latent, decoder, latent], generator) for v, u in permutations(self.views, 2)}
        )

    def compute_loss(self, batch: Batch, steps: int, sigma: float = PAPER_SIGMA) -> Tensor:
        """The intra-view and inter-view terms."""
        latents, keys = self.encode_batch(batch)
        decoders = self.decoders
        applications = [
            Application(decoders[f"{v}>{u}"], latents[v], batch.view_masks[v]) for v, u in self.list_view_pairs()
        ]
        decoded = iter(run_mlps(applications, batch.workspace))
        queries = [[latent, *islice(decoded, len(latents) - 1)] for latent in latents]
        return self.compute_contrastive_loss(batch, queries, keys, steps, sigma)

    def infer_latents(self, views: Sequence[Tensor], mask: Tensor) -> list[Tensor]:
        """Each view's target embedding; a missing one is decoded from the others."""
        partial_mask = drop_complete_mask(mask)
        latents = self.infer_observed(self.target, views, partial_mask)

        def decode(v: int, u: int, rows: Tensor) -> Tensor:
            # The loss leaves a decoder's scale free, while a target embedding's entries have variance 1.
            decoded = self.decoders[f"{v}>{u}"].infer(latents[v], rows)
            return normalize_rows(decoded, scale=decoded.shape[1] ** 0.5)

        return self.impute_rows(latents, decode, partial_mask)

    def embed(self, views: Sequence[Tensor], mask: Tensor) -> list[Tensor]:
        """As in the authors' code, each embedding passes through its view's decoders."""
        embeddings, decoders = [], self.decoders
        for v, latent in enumerate(self.infer_latents(views, mask)):
            other_views = self.get_other_views(v)
            decoded = [decoders[f"{v}>{u}"].infer(latent) for u in other_views] or [latent]
            if len(decoded) > 1:
                decoded[0] *= self.weights[other_views[0]]
                for u, term in zip(other_views[1:], decoded[1:], strict=True):
                    decoded[0].add_(term, alpha=self.weights[u])
            embeddings.append(normalize_rows(decoded[0]))
        return embeddings
