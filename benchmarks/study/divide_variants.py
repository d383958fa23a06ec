"""DIVIDE as its paper's ablations change it. Two views only."""

from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save
from torch import Tensor, nn

from divide_fast import DIVIDE, random_walk_loss, transition_matrix
from divide_fast.atomic import write_atomically
from divide_fast.estimators.divide import DivideMethod
from divide_fast.models.divide import DivideNetwork
from divide_fast.models.mlp import Application, run_mlps
from divide_fast.models.network import Batch

SNAPSHOT_EPOCHS = (2, 20, 100, 200)


@dataclass(frozen=True)
class Variant:
    intra: bool = True
    inter: bool = True
    decoder: bool = True
    target: str = "momentum"  # or "stop" (shared weights, no gradient), or "share"
    graph: str = "self & swap"
    rule: str = "walk"  # or "knn" or "epsilon"
    size: float = 5  # the steps, the neighbors, or the squared distance

    def compute_target_matrix(self, z: Tensor) -> Tensor:
        """The target matrix T."""
        z = F.normalize(z.detach().float())
        identity = torch.eye(len(z), device=z.device)
        if self.rule == "walk":
            return (identity + transition_matrix(z, steps=int(self.size))) / 2
        distances = 2 - 2 * z @ z.T
        if self.rule == "knn":
            indices = (distances + 9 * identity).topk(int(self.size), largest=False).indices
            adjacency = torch.zeros_like(identity).scatter_(1, indices, 1)
        else:
            adjacency = (distances < self.size).float()
        return (identity + adjacency / adjacency.sum(1, keepdim=True)) / 2

    def compute_divergence(self, latents: list[Tensor], labels_true: np.ndarray) -> float:
        """KL(ground labels_true || T) on one batch, averaged over rows and views."""
        same = torch.from_numpy(labels_true[:, None] == labels_true).float()
        ideal = same / same.sum(1, keepdim=True)
        ratios = [
            torch.xlogy(ideal, ideal / self.compute_target_matrix(z).clamp_min(1e-12)).sum(1).mean() for z in latents
        ]
        return float(np.mean(ratios))


class NoDecoder(nn.Module):
    def infer(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        return x.clone()


def run_mlp(mlp: nn.Module, x: Tensor, batch: Batch) -> Tensor:
    return x if isinstance(mlp, NoDecoder) else run_mlps([Application(mlp, x, None)], batch.workspace)[0]


def make_ablated_estimator(variant: Variant, cache: Path, snapshots: dict[int, np.ndarray]) -> type[DIVIDE]:
    """Variants that differ only in the target share the first hundred epochs, through a file in `cache`."""

    class Network(DivideNetwork):
        def __init__(self, *args: object, **kwargs: object) -> None:
            super().__init__(*args, **kwargs)
            if not variant.decoder:
                self.decoders.update({name: NoDecoder() for name in self.decoders})

        def compute_loss(self, batch, steps: int, sigma: float) -> Tensor:
            if variant == Variant():
                return super().compute_loss(batch, steps, sigma)
            queries = [run_mlp(self.online[v], batch.views[v], batch) for v in self.views]
            encoders = self.online if variant.target == "share" else self.target
            keys = [run_mlp(encoders[v], batch.views[v], batch) for v in self.views]
            joined = torch.cat([F.normalize(key) for key in keys], 1)
            total = 0
            for u, v in ((0, 1), (1, 0)):
                intra_graph = {"swap": keys[v], "concat": joined}.get(variant.graph, keys[u])
                inter_graph = {"self": keys[v], "concat": joined}.get(variant.graph, keys[u])
                terms = [(queries[u], intra_graph)] if variant.intra else []
                if variant.inter:
                    terms.append((run_mlp(self.decoders[f"{v}>{u}"], queries[v], batch), inter_graph))
                if len(terms) == 2 and intra_graph is inter_graph:
                    total += 2 * self._compute_term(
                        torch.stack([query for query, _ in terms]), keys[u], intra_graph, steps
                    )
                else:
                    total += sum(self._compute_term(query, keys[u], graph, steps) for query, graph in terms)
            return total / 2

        def _compute_term(self, query: Tensor, key: Tensor, graph: Tensor, steps: int) -> Tensor:
            if variant.rule == "walk" or not steps:
                return random_walk_loss(query, key, graph=graph.detach(), steps=steps and int(variant.size))
            # InfoNCE, with each positive logit exchanged for the target's mean logit.
            query, key = F.normalize(query.float(), dim=-1), F.normalize(key.float())
            exchange = (query * (key - variant.compute_target_matrix(graph) @ key)).sum(-1).mean() / 0.5
            return random_walk_loss(query, key, steps=0) + exchange

        def embed(self, views, mask: Tensor) -> list[Tensor]:
            if variant.inter:
                return super().embed(views, mask)
            return [F.normalize(latent) for latent in self.infer_latents(views, mask)]  # the decoders are untrained

    class Method(DivideMethod):
        network = Network

        def plan(self, network):
            plan = super().plan(network)
            if variant.target != "momentum":
                plan.momentum = 0.0
            return plan

        def run(self, trainer, checkpoint, verbose) -> None:
            network, samples, half = trainer.network, trainer.samples, trainer.stages[0].step_count
            warmup_path = cache.with_name("-".join(map(str, (cache.name, *astuple(variant)[:4]))) + ".safetensors")
            if warmup_path.exists() and variant != Variant():
                trainer.restore(load_file(warmup_path))
            for epoch in SNAPSHOT_EPOCHS:
                trainer.run(until=epoch * half // 100)
                if epoch == 100 and not warmup_path.exists() and samples.mask.all() and variant.target == "momentum":
                    write_atomically(warmup_path, save({name: x.clone() for name, x in trainer.state().items()}))
                if variant == Variant():
                    parts = network.embed(samples.views, torch.tensor(samples.mask, device=samples.device))
                    snapshots[epoch] = torch.cat(parts, 1).float().numpy(force=True)
            if variant.target == "share":
                for target, online in zip(network.target.buffers(), network.online.buffers(), strict=True):
                    target.copy_(online)

    return type("AblatedDIVIDE", (DIVIDE,), {"_method": Method})
