"""Parity cases for every back end: each is compared with the reference in float64."""

from dataclasses import dataclass, field, replace

import torch

from divide_fast import random_walk_loss
from divide_fast.ops.protocol import force_strategy


def make_clustered_rows(n, d, generator, cluster_std=0.25, cluster_count=5):
    """Rows around a few centers, near enough for the heat kernel to mix them."""
    centers = torch.randn(cluster_count, d, generator=generator)
    labels = torch.randint(cluster_count, (n,), generator=generator)
    return centers[labels] + cluster_std * torch.randn(n, d, generator=generator)


@dataclass
class Case:
    n: int = 37
    d: int = 19
    sets: int | None = None
    graph_width: int | None = None
    negatives: int = 0
    masked: float = 0.0  # the fraction of rows that are masked and filled with NaN
    noise: float = 1.0  # how far queries lie from their keys
    cluster_std: float = 0.25
    scale: float = 1.0
    degenerate: bool = False  # zero rows and duplicate rows
    strided: bool = False
    classes: int = 0  # the number of distinct labels, or 0 for no labels
    has_key: bool = True
    seed: int = 0
    settings: dict = field(default_factory=dict)

    def tensors(self, dtype=torch.float32, device="cpu"):
        """The tensor arguments of the loss, by name."""
        generator = torch.Generator().manual_seed(self.seed)
        key = make_clustered_rows(self.n, self.d, generator, self.cluster_std)
        shape = key.shape if self.sets is None else (self.sets, *key.shape)
        tensors = {"query": key + self.noise * torch.randn(shape, generator=generator), "key": key}
        if self.graph_width:
            tensors["graph"] = make_clustered_rows(self.n, self.graph_width, generator, self.cluster_std)
        mask = torch.rand(self.n, generator=generator) >= self.masked
        for offset, x in enumerate(tensors.values()):
            if self.degenerate:
                x[..., 5:9, :] = x[..., 4:5, :]
                x[..., offset : offset + 2, :] = 0
            x[..., ~mask, :] = torch.nan
        if self.negatives:
            tensors["negatives"] = make_clustered_rows(self.negatives, self.d, generator)
        tensors = {name: (x * self.scale).to(device, dtype) for name, x in tensors.items()}
        mask = mask.to(device)
        if self.strided:
            tensors = {name: x.mT.repeat_interleave(2, -1).mT[..., ::2, :] for name, x in tensors.items()}
            mask = mask.repeat_interleave(2)[::2]
        if self.classes:
            tensors["labels"] = (torch.randint(self.classes, (self.n,), generator=generator) * 1000 - 7).to(device)
        if not self.has_key:
            del tensors["key"]
        return tensors | ({"mask": mask} if self.masked else {})


CASES = {
    "default": Case(),
    "one row": Case(n=1),
    "one row and negatives": Case(n=1, negatives=3),
    "two rows": Case(n=2, d=3),
    "one column": Case(d=1),
    "several tiles": Case(n=131, d=70),
    "wide": Case(n=21, d=300),
    "strided": Case(sets=2, graph_width=7, negatives=5, masked=0.2, strided=True),
    "no walk": Case(settings={"steps": 0}),
    "one step": Case(settings={"steps": 1, "alpha": 0.0}),
    "long walk": Case(n=23, settings={"steps": 64, "sigma": 0.3}),
    "cold": Case(settings={"temperature": 0.02}),
    "cold and far": Case(noise=30, settings={"temperature": 0.002}),
    "small sigma": Case(cluster_std=0.03, graph_width=12, settings={"sigma": 0.002}),
    "zero and duplicate rows": Case(degenerate=True, settings={"sigma": 0.7}),
    "duplicates at small sigma": Case(degenerate=True, graph_width=9, settings={"sigma": 1e-5}),
    "mask": Case(masked=0.4),
    "all masked": Case(n=5, negatives=2, masked=1.0),
    "negatives": Case(negatives=75),
    "query sets": Case(sets=3),
    "graph": Case(graph_width=33),
    "sum": Case(masked=0.3, settings={"reduction": "sum"}),
    "mean": Case(sets=2, masked=0.3, settings={"reduction": "mean"}),
    "everything": Case(n=70, sets=2, graph_width=5, negatives=9, masked=0.3, degenerate=True),
}

# These need more than the textbook formula gives in fp32.
HARD_CASES = {
    "converged": Case(d=64, cluster_std=3, noise=0.3, settings={"temperature": 0.03}),
    "huge rows": Case(scale=1e25),
    "tiny rows": Case(scale=1e-25),
}

CLIP = {"symmetric": True}
SIMCLR = {"symmetric": True, "batch_negatives": "all"}
MOCO = {"batch_negatives": "none"}

# Every way to choose the positives and the negatives. All but MoCo also take a walk.
VARIANTS = {
    "infonce": Case(),
    "labels": Case(classes=12),
    "clip": Case(settings=CLIP),
    "clip with labels": Case(classes=12, settings=CLIP),
    "simclr": Case(settings=SIMCLR),
    "supcon": Case(classes=12, has_key=False),
    "moco": Case(negatives=75, settings=MOCO),
}


def vary_case(case, settings=(), **fields):
    return replace(case, **fields, settings=case.settings | dict(settings))


def _make_contrastive_cases():
    mean, rows = {"steps": 0, "reduction": "mean"}, {"steps": 0, "reduction": "none"}
    cases = {}
    for name, case in VARIANTS.items():
        cases[name] = vary_case(case, mean, n=131, d=70)
        cases[f"{name}, everything"] = vary_case(case, rows, negatives=9, masked=0.3, degenerate=True, strided=True)
        cases[f"{name}, cold"] = vary_case(case, mean | {"temperature": 0.002}, noise=30, masked=0.1)
        cases[f"{name}, one row"] = vary_case(case, rows, n=1)
    for name in ("infonce", "clip", "moco"):
        cases[f"{name}, converged"] = vary_case(
            VARIANTS[name], mean | {"temperature": 0.03}, d=64, cluster_std=3, noise=0.3
        )
    return cases | {
        "clip, huge rows": vary_case(VARIANTS["clip"], mean, scale=1e25),
        "simclr, tiny rows": vary_case(VARIANTS["simclr"], mean, scale=1e-25),
        "clip, all masked": vary_case(VARIANTS["clip"], mean, n=5, negatives=2, masked=1.0),
        "supcon, one class": vary_case(VARIANTS["supcon"], mean, classes=1),
        "supcon, no positives": vary_case(VARIANTS["supcon"], mean, n=5, classes=10**6),
    }


# These reach a back end's `compute_loss_and_grads`, except "infonce" with reduction="none".
CONTRASTIVE_CASES = _make_contrastive_cases()


def evaluate(tensors, settings, backend):
    """The loss under uneven row weights, and each of its gradients, by name."""
    settings = {"reduction": "none"} | settings
    like = tensors["query"]
    leaves = {n: tensors[n].detach().requires_grad_() for n in ("query", "key", "negatives") if n in tensors}
    dtype = torch.promote_types(like.dtype, torch.float32)
    temperature = settings.pop("temperature", 0.5)
    leaves["temperature"] = torch.tensor(temperature, dtype=dtype, device=like.device, requires_grad=True)
    loss = random_walk_loss(**tensors | leaves, **settings, backend=backend)
    weights = torch.arange(loss.numel(), device=like.device).view(loss.shape) % 7 / 4 - 0.375
    grads = torch.autograd.grad(loss, list(leaves.values()), weights.to(dtype))
    return {"loss": loss.detach(), **dict(zip(leaves, grads, strict=True))}


def relative_error(actual, expected, floor=1e-30):
    """Root-mean-square error relative to the expected norm, or to `floor` if that is larger."""
    actual, expected = actual.double().cpu(), expected.double().cpu()
    return ((actual - expected).norm() / expected.norm().clamp_min(floor)).item()


def assert_parity(case, backend, strategy=None, dtype=torch.float32, device="cpu", tolerance=1e-4):
    """The loss and each gradient match float64, and the inputs are left as they were."""
    tensors = case.tensors(dtype, device)
    before = {name: x.clone() for name, x in tensors.items()}
    exact = {name: x.double() if x.is_floating_point() else x for name, x in before.items()}
    expected = evaluate(exact, case.settings, "reference")
    with force_strategy(strategy):
        actual = evaluate(tensors, case.settings, backend)
    for name, value in expected.items():
        assert actual[name].shape == value.shape, name
        # A result that is exactly zero, as with one row, is held to an absolute error instead.
        error = relative_error(actual[name], value, floor=1e-30 if value.any() else 1.0)
        assert error <= tolerance, f"{name} is off by a relative {error:.1e}"
    for name, x in tensors.items():
        torch.testing.assert_close(x, before[name], rtol=0, atol=0, equal_nan=True)
