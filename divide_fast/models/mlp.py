"""The multilayer perceptrons that both networks consist of."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from divide_fast.ops.layers import dispatch
from divide_fast.ops.layers.stack import LayerStack, LayerTensors, MlpCall, Workspace


class BaseMLP(nn.Module):
    """Owns the parameters. `ops.layers` computes with them."""

    _stack: LayerStack | None = None

    def get_first_weight(self) -> Tensor:
        raise NotImplementedError

    def list_layers(self) -> list[LayerTensors]:
        raise NotImplementedError

    def get_stack(self) -> LayerStack:
        if self._stack is None or not self._stack.is_current(self.get_first_weight()):
            self._stack = LayerStack(self.list_layers())
        return self._stack

    def infer(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Apply the running statistics and no dropout. Rows that `mask` excludes are zero."""
        return dispatch.run_inference(self.get_stack(), x, mask)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_stack": None}


class Application(NamedTuple):
    """`mlp` applied to the rows of `x` that `mask` keeps."""

    mlp: BaseMLP
    x: Tensor
    mask: Tensor | None


def run_mlps(applications: Iterable[Application], workspace: Workspace, frozen: bool = False) -> Sequence[Tensor]:
    """Run the training pass of distinct MLPs together. When `frozen`, only the inputs get a gradient."""
    calls = []
    for mlp, x, mask in applications:
        stack = mlp.get_stack()
        calls.append(MlpCall(stack, x, mask, frozen or not stack.layers[0].weight.requires_grad))
    return dispatch.run_training(calls, workspace)


class Layer(nn.Module):
    """A linear map without bias, with the parameters of an optional batch normalization and activation."""

    running: Tensor | None

    def __init__(
        self, in_features: int, out_features: int, generator: torch.Generator, normalize: bool, activate: bool
    ) -> None:
        super().__init__()
        zeros = _empty_float32(out_features).zero_()
        self.weight = _init_uniform(in_features, generator, out_features, in_features)
        self.register_buffer("running", torch.stack([zeros, zeros + 1]) if normalize else None)
        self.scale = nn.Parameter(zeros + 1) if activate else None
        self.shift = nn.Parameter(zeros) if activate else None


class MLP(BaseMLP):
    """Hidden layers with batch normalization and ReLU, dropout after the first two, and a linear output."""

    def __init__(
        self, sizes: Sequence[int], generator: torch.Generator, dropout: float = 0.0, normalize_output: bool = False
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.layers: list[Layer] = []
        for index, (in_features, out_features) in enumerate(pairwise(sizes)):
            is_hidden = index < len(sizes) - 2
            self.layers.append(Layer(in_features, out_features, generator, is_hidden or normalize_output, is_hidden))
            self.add_module(str(index), self.layers[-1])

    def get_first_weight(self) -> Tensor:
        return self.layers[0].weight

    def list_layers(self) -> list[LayerTensors]:
        layers = []
        for index, layer in enumerate(self.layers):
            activate = layer.scale is not None
            dropout = self.dropout if activate and index < 2 else 0.0
            layers.append(LayerTensors(layer.weight, layer.scale, layer.shift, layer.running, activate, dropout))
        return layers


class Perceptron(BaseMLP):
    """Two linear maps with biases, a ReLU between them, and no normalization."""

    def __init__(self, sizes: Sequence[int], generator: torch.Generator) -> None:
        super().__init__()
        shapes = list(pairwise(sizes))
        self.weights = nn.ParameterList(_init_uniform(fan_in, generator, width, fan_in) for fan_in, width in shapes)
        self.biases = nn.ParameterList(_init_uniform(fan_in, generator, width) for fan_in, width in shapes)

    def get_first_weight(self) -> Tensor:
        return self.weights[0]

    def list_layers(self) -> list[LayerTensors]:
        return [LayerTensors(self.weights[i], None, self.biases[i], None, i == 0, 0.0) for i in range(2)]


def _init_uniform(in_features: int, generator: torch.Generator, *shape: int) -> nn.Parameter:
    """PyTorch's default initialization for a layer with `in_features` inputs, drawn from `generator`."""
    bound = in_features**-0.5
    return nn.Parameter(_empty_float32(*shape).uniform_(-bound, bound, generator=generator))


def _empty_float32(*shape: int) -> Tensor:
    """An empty tensor that ignores the caller's default dtype and device."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")
