"""The definition of a method: its network, and the stages that train it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch

from divide_fast.data import Array
from divide_fast.models.network import Network
from divide_fast.preprocessing.preprocessor import Preprocessor
from divide_fast.training.checkpoint import Checkpoint
from divide_fast.training.loop import Stage, Trainer

MAX_INPUT_COMPONENTS = 48
DEFAULT_LR = 0.012


def make_lr_schedule(peak_lr: float, steps: int, decay: bool) -> Callable[[int], float]:
    """A learning rate that rises over the first tenth of the steps, and with `decay` falls to 0 over the rest."""
    return lambda step: peak_lr * min(10 * step / steps, (1 - step / steps) / 0.9 if decay else 1)


@dataclass
class Plan:
    """The stages, with the target network's momentum, Adam's settings, and the input noise's standard deviation."""

    stages: list[Stage]
    momentum: float
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    input_noise: float = 0.0


@dataclass
class Method:
    """`mask` is (n, V), for the rows that training sees. The other fields are the estimator's settings."""

    name: ClassVar[str]
    network: ClassVar[Any]

    mask: Array
    paper: bool
    without: Collection[str]
    max_steps: int | None
    training_benefit: float = 1.0

    def architecture(self) -> dict[str, Any]:
        """The network's keyword arguments, and optionally "max_components". A saved model stores them."""
        raise NotImplementedError

    def plan(self, network: Any) -> Plan:
        raise NotImplementedError

    @classmethod
    def build(cls, preprocessor: Preprocessor, architecture: dict[str, Any], seed: int) -> Network:
        generator = torch.Generator().manual_seed(seed)
        settings = dict(architecture)
        input_counts = preprocessor.count_network_inputs(settings.pop("max_components", None))
        return cls.network(input_counts, preprocessor.weights.tolist(), generator, **settings)

    def run(self, trainer: Trainer, checkpoint: Checkpoint | None, verbose: bool) -> None:
        trainer.run(checkpoint, verbose)

    def uses(self, part: str) -> bool:
        """The papers' recipes have none of the parts but the walk."""
        return part not in self.without and (part == "walk" or not self.paper)

    def get_encoder_settings(self) -> dict[str, Any]:
        """A small encoder suffices where the learned embedding will have little weight.

        "max_components" excludes the minor components, from which an encoder would memorize samples.
        """
        hidden = [256, 256] if self.training_benefit > 0.3 else [128]
        return {"max_components": MAX_INPUT_COMPONENTS, "hidden": hidden, "latent": 64, "dropout": 0.0}

    def get_default_step_count(self) -> int:
        """Fewer steps for few samples, where the encoders overfit, and for many views, which give more loss terms."""
        sample_count, view_count = self.mask.shape
        return int(np.clip(min(0.25 * sample_count, 600) * self.training_benefit, 60, None) * min(1, 3 / view_count))

    def make_default_plan(self, stages: list[Stage], max_input_noise: float) -> Plan:
        """The fewer the samples, the more often each is seen, and the more noise it takes to prevent memorizing it."""
        return Plan(stages, momentum=0.95, betas=(0.8, 0.98), input_noise=min(max_input_noise, 2000 / len(self.mask)))

    def scale_stage_lengths(self, lengths: list[int]) -> list[int]:
        """The stages' lengths, scaled to add up to `max_steps` if that is set."""
        if self.max_steps is None:
            return lengths
        return np.diff(np.cumsum([0, *lengths]) * self.max_steps // sum(lengths)).tolist()
