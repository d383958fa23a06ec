"""The settings that all loss modules share."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from divide_fast.ops.loss.call import Sigma
from divide_fast.ops.loss.checks import BACKENDS, check_choice, check_scalar, check_steps
from divide_fast.ops.loss.scalars import is_auto

MAX_LOG_SCALE = math.log(100)  # a learned temperature stays between 0.01 and 100


class _ClampedExp(torch.autograd.Function):
    """exp of a value clamped to [-bound, bound].

    Outside the bounds, a gradient that leads back passes. With `torch.clamp` alone, the parameter could never return.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, bound: float) -> Tensor:
        clamped = x.clamp(-bound, bound)
        result = clamped.exp()
        ctx.save_for_backward(result, x - clamped)
        return result

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        result, excess = ctx.saved_tensors
        return (grad_output * result).masked_fill(grad_output * excess < 0, 0), None


class LossModule(nn.Module):
    """Holds the settings, each of which may be assigned between calls."""

    learn_temperature = False

    def __init__(
        self,
        temperature: float | Tensor,
        sigma: Sigma,
        steps: int,
        alpha: float | Tensor,
        learn_temperature: bool,
        backend: str,
    ) -> None:
        super().__init__()
        check_scalar("temperature", temperature)
        check_scalar("alpha", alpha)
        if not is_auto(sigma):
            check_scalar("sigma", sigma)  # type: ignore[arg-type]
        check_steps(steps)
        check_choice("backend", backend, BACKENDS)
        settings = {"temperature": temperature, "sigma": sigma, "alpha": alpha}
        if learn_temperature:
            log_scale = -math.log(temperature.item() if isinstance(temperature, Tensor) else temperature)
            self.log_scale = nn.Parameter(torch.tensor(log_scale))
            self.max_log_scale = max(MAX_LOG_SCALE, abs(log_scale))
            del settings["temperature"]
        for name, value in settings.items():
            if isinstance(value, Tensor) and not value.requires_grad:
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)
        self.steps, self.learn_temperature, self.backend = steps, learn_temperature, backend

    def __getattr__(self, name: str) -> Any:
        if name == "temperature" and self.learn_temperature:
            return self._compute_logit_scale().detach().reciprocal()
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "temperature" and self.learn_temperature:
            raise AttributeError("temperature cannot be assigned with learn_temperature=True; it is exp(-log_scale)")
        if name in self.__dict__.get("_buffers", ()) and not isinstance(value, Tensor | None):
            delattr(self, name)  # a number replaces a tensor setting
        super().__setattr__(name, value)

    def _compute_logit_scale(self) -> Tensor:
        return _ClampedExp.apply(self.log_scale, self.max_log_scale)

    def get_settings(self) -> dict[str, Any]:
        """Return the settings as keyword arguments of `random_walk_loss`."""
        settings = {"sigma": self.sigma, "steps": self.steps, "alpha": self.alpha, "backend": self.backend}
        if self.learn_temperature:
            settings["logit_scale"] = self._compute_logit_scale()
        else:
            settings["temperature"] = self.temperature
        return settings

    def extra_repr(self) -> str:
        settings = {name: getattr(self, name) for name in ("temperature", "sigma", "steps", "alpha")}
        return ", ".join(f"{name}={'tensor' if isinstance(x, Tensor) else x}" for name, x in settings.items())
