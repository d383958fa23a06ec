"""The calls that gpu.py times: each with this library, and as one would write it in PyTorch."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import divide_fast

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEMPERATURE = 0.07
CLASS_COUNT = 100
Step = Callable[[], Tensor]  # one forward and backward pass; returns the gradient of the first input


class Methods(NamedTuple):
    """The ways to compute one call."""

    ours: Step
    peers: dict[str, Step]  # the fastest one counts
    packages: dict[str, Step]  # other libraries, reported separately
    flop: float  # the least matmul work that the call needs
    exact: Step | None = None  # in float64


def make_embeddings(n: int, d: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return queries and keys around 15 centers."""
    randn = partial(torch.randn, generator=torch.Generator(DEVICE).manual_seed(0), device=DEVICE)
    key = randn(15, d)[randn(n, 15).argmax(1)] + 0.3 * randn(n, d)
    return (key + 0.3 * randn(n, d)).to(dtype), key.to(dtype)


def make_step(loss: Callable[..., Tensor], *inputs: Tensor, autocast: bool = False) -> Step:
    leaves = [x.detach().requires_grad_() for x in inputs]

    def step() -> Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast, cache_enabled=False):
            value = loss(*leaves)
        return torch.autograd.grad(value, leaves, allow_unused=True)[0]

    return step


def compute_infonce(query: Tensor, key: Tensor, temperature: Tensor) -> Tensor:
    logits = F.normalize(query) / temperature @ F.normalize(key).T
    return F.cross_entropy(logits, torch.arange(len(key), device=DEVICE))


def compute_clip(image: Tensor, text: Tensor, temperature: Tensor) -> Tensor:
    """open_clip's formula, which has one product for each direction."""
    image, text, labels = F.normalize(image), F.normalize(text), torch.arange(len(text), device=DEVICE)
    return (
        F.cross_entropy(image / temperature @ text.T, labels) + F.cross_entropy(text / temperature @ image.T, labels)
    ) / 2


def compute_self_logits(first: Tensor, second: Tensor, temperature: Tensor) -> tuple[Tensor, Tensor]:
    z = F.normalize(torch.cat([first, second]))
    indices = torch.arange(len(z), device=DEVICE)
    return (z / temperature @ z.T).masked_fill(indices[:, None] == indices, -1e30), indices


def compute_ntxent(first: Tensor, second: Tensor, temperature: Tensor) -> Tensor:
    logits, indices = compute_self_logits(first, second, temperature)
    return F.cross_entropy(logits, indices.roll(len(first)))


def compute_supcon(first: Tensor, second: Tensor, temperature: Tensor) -> Tensor:
    logits, indices = compute_self_logits(first, second, temperature)
    is_positive = (indices[:, None] % CLASS_COUNT == indices % CLASS_COUNT) & (indices[:, None] != indices)
    return -(logits.log_softmax(1).where(is_positive, 0).sum(1) / is_positive.sum(1).clamp_min(1)).mean()


def get_packages(d: int) -> dict[str, Callable[..., Tensor]]:
    """Return the CLIP losses of the packages that are installed. memeff takes no learned temperature."""
    packages: dict[str, Callable[..., Tensor]] = {}
    if find_spec("memeff"):
        from memeff import MemoryEfficientCLIPLoss

        module = MemoryEfficientCLIPLoss(temperature=TEMPERATURE, stable=False)
        packages["memeff"] = lambda image, text, temperature: module(image, text)
    if find_spec("inf_cl"):
        from inf_cl import cal_flash_loss

        def compute_inf_cl(image: Tensor, text: Tensor, temperature: Tensor) -> Tensor:
            image, text = F.normalize(image), F.normalize(text)
            loss = partial(cal_flash_loss, scale=1 / temperature, head_dim=min(256, d & -d))
            return (loss(image, text).mean() + loss(text, image).mean()) / 2

        packages["inf-cl"] = compute_inf_cl
    return packages


def make_contrastive_methods(name: str, n: int, d: int, dtype: torch.dtype = torch.bfloat16) -> Methods:
    """A loss without a walk and with a learned temperature. The self-contrastive ones have two views of n rows."""
    labels = torch.arange(2 * n, device=DEVICE) % CLASS_COUNT
    temperature = torch.tensor(TEMPERATURE, device=DEVICE)
    module = {"clip": divide_fast.ClipLoss, "ntxent": divide_fast.NTXentLoss, "supcon": divide_fast.SupConLoss}.get(
        name
    )
    module = module and module(backend="triton")

    def compute_ours(first: Tensor, second: Tensor, temperature: Tensor) -> Tensor:
        if module is None:
            return divide_fast.random_walk_loss(first, second, temperature=temperature, steps=0, backend="triton")
        if name == "clip":
            return module(first, second, temperature.reciprocal())
        module.temperature = temperature
        return module(first, second) if name == "ntxent" else module(torch.cat([first, second]), labels)

    formula = {"infonce": compute_infonce, "clip": compute_clip, "ntxent": compute_ntxent, "supcon": compute_supcon}[
        name
    ]
    inputs = *make_embeddings(n, d, dtype), temperature
    peers = {"eager": formula, "compiled": torch.compile(formula, dynamic=False)}
    return Methods(
        ours=make_step(compute_ours, *inputs),
        peers={key: make_step(loss, *inputs, autocast=True) for key, loss in peers.items()},
        packages={key: make_step(loss, *inputs) for key, loss in (get_packages(d) if name == "clip" else {}).items()},
        flop=(12 if name in ("ntxent", "supcon") else 6) * n * n * d,
        exact=make_step(formula, *(x.double() for x in inputs)) if n <= 4096 else None,
    )


def compute_attention_grad(query: Tensor, key: Tensor) -> Tensor:
    """The default loss's query gradient by six fp16 attention calls: five steps, and the softmax's mean key."""
    norm = query.norm(dim=1, keepdim=True)
    query, key = query / norm, F.normalize(key)
    walked = heads = key.half()[None, None]
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if DEVICE == "cuda" else SDPBackend.MATH):
        for _ in range(5):
            walked = F.scaled_dot_product_attention(heads, heads, walked, scale=2 / 0.1)
        mean_key = F.scaled_dot_product_attention(query.half()[None, None], heads, heads, scale=1 / 0.5)
    grad = (mean_key[0, 0] - 0.5 * (key + walked[0, 0])) / (0.5 * len(key))
    return (grad - (grad * query).sum(1, keepdim=True) * query) / norm


def make_default_methods(n: int, d: int) -> Methods:
    """The default loss, in fp32 and with detached keys."""
    query, key = make_embeddings(n, d, torch.float32)
    exact = make_step(partial(divide_fast.random_walk_loss, key=key.double()), query.double())
    return Methods(
        ours=make_step(partial(divide_fast.random_walk_loss, key=key, backend="triton"), query),
        peers={"cuDNN": partial(compute_attention_grad, query, key)},
        packages={},
        flop=24 * n * n * d,
        exact=exact if n <= 32768 else None,
    )


def make_walk_step(n: int, d: int, steps: int) -> Step:
    query, key = make_embeddings(n, d, torch.bfloat16)
    return make_step(partial(divide_fast.random_walk_loss, key=key, steps=steps, backend="triton"), query)


def make_matmul_step(n: int, k: int, d: int) -> Step:
    a, b = (torch.randn(shape, device=DEVICE, dtype=torch.float16) for shape in ((n, k), (k, d)))
    return partial(torch.mm, a, b)
