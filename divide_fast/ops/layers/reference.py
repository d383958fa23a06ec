"""The MLP in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from divide_fast.ops.layers.stack import EPSILON, MOMENTUM, LayerStack, MlpCall, Workspace

_UINT32_MASK = 2**32 - 1


def run_training(call: MlpCall, workspace: Workspace) -> Tensor:
    x, offset = call.x, workspace.reserve_seed_offset(call.stack)
    for index, layer in enumerate(call.stack.layers):
        weight, scale, shift = (
            p.detach() if call.frozen and p is not None else p for p in (layer.weight, layer.scale, layer.shift)
        )
        assert weight is not None
        hidden = F.linear(x, weight).float()
        if layer.running is not None:
            hidden = _normalize_batch(hidden, call.mask, layer.running)
        hidden = hidden if scale is None else hidden * scale
        hidden = hidden if shift is None else hidden + shift
        hidden = hidden.relu() if layer.activate else hidden
        if layer.dropout:
            keep_mask = _draw_keep_mask(hidden.shape, layer.dropout, workspace.seed + (offset + index))
            hidden = hidden * (keep_mask / (1 - layer.dropout)).to(hidden.dtype)
        x = (hidden if call.mask is None else hidden * call.mask[:, None]).to(x.dtype)
    return x


@torch.no_grad()
def run_inference(stack: LayerStack, x: Tensor, mask: Tensor | None) -> Tensor:
    for layer in stack.layers:
        weight, scale, shift, running = (None if tensor is None else tensor.to(x.dtype) for tensor in layer[:4])
        assert weight is not None
        if running is None:
            x = F.linear(x, weight, shift)
        else:
            x = F.batch_norm(F.linear(x, weight), running[0], running[1], scale, shift, eps=EPSILON)
        x = x.relu_() if layer.activate else x
    return x if mask is None else x.masked_fill_(~mask[:, None], 0)


def _normalize_batch(hidden: Tensor, mask: Tensor | None, running: Tensor) -> Tensor:
    if mask is None and len(hidden) > 1:
        return F.batch_norm(hidden, running[0], running[1], None, None, True, MOMENTUM, EPSILON)
    observed = torch.ones_like(hidden[:, :1]) if mask is None else mask[:, None].float()
    row_count = observed.sum()
    row_weights = observed / row_count.clamp_min(1)
    mean = (hidden * row_weights).sum(0)
    centered = hidden - mean
    variance = (centered.square() * row_weights).sum(0)
    with torch.no_grad():
        unbiased = variance * row_count / (row_count - 1).clamp_min(1)
        running.lerp_(torch.stack([mean, unbiased]), (row_count > 1).float() * MOMENTUM)
    return centered * torch.rsqrt(variance + EPSILON)


def _hash_uint32(x: Tensor) -> Tensor:
    """The same function as in csrc/layers/batch_norm.h and kernels/layers/epilogue.py, on int64."""
    x = x & _UINT32_MASK
    x = (x ^ (x >> 16)) * 0x7FEB352D & _UINT32_MASK
    return (x ^ (x >> 15)) * 0x2C1B3C6D & _UINT32_MASK


def _draw_keep_mask(shape: torch.Size, dropout: float, seed: Tensor) -> Tensor:
    rows, columns = (torch.arange(size, device=seed.device) for size in shape)
    return _hash_uint32(_hash_uint32(_hash_uint32(seed) + rows)[:, None] + columns) >> 8 >= int(dropout * 2**24)
