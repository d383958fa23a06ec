"""The DIVIDE estimator: its network sizes and its schedule."""

from functools import partial
from typing import Any

import numpy as np

from divide_fast.estimators.base import MultiViewClusterer
from divide_fast.estimators.training_plan import DEFAULT_LR, Method, Plan, make_lr_schedule
from divide_fast.models.divide import DivideNetwork
from divide_fast.models.network import PAPER_SIGMA
from divide_fast.training.loop import Stage

DEFAULT_SIGMA = 0.15
MAX_INPUT_NOISE = 0.55


class DivideMethod(Method):
    name = "DIVIDE"
    network = DivideNetwork

    def architecture(self) -> dict[str, Any]:
        if self.paper:
            return {"hidden": [1024] * 3, "latent": 128, "decoder": 512, "dropout": 0.2, "plain_decoders": True}
        settings = self.get_encoder_settings()
        return {**settings, "decoder": settings["hidden"][0] // 2, "plain_decoders": False}

    def plan(self, network: DivideNetwork) -> Plan:
        """Half the steps on the identity target and half on the walk's."""
        rows = np.flatnonzero(self.mask.all(1) | self.uses("incomplete_rows"))
        if not len(rows):
            raise ValueError(
                f"these settings train on samples that have every view, but 0 of {len(self.mask)} samples have all "
                f"{self.mask.shape[1]} views. Use preset='auto' and without=()."
            )
        # A step is quadratic in the batch size and the view count, and matters little on compact data.
        is_reduced = self.mask.shape[1] > 8 and self.training_benefit <= 0.3
        batch_size = min(1024 if self.paper else 128 if is_reduced else 256, len(rows))
        half = 100 * (len(rows) // batch_size) if self.paper else self.get_default_step_count() // 2
        lengths = self.scale_stage_lengths([half, half])
        lr = make_lr_schedule(2e-3 if self.paper else DEFAULT_LR, sum(lengths), decay=not self.paper)
        compute_loss = partial(network.compute_loss, sigma=PAPER_SIGMA if self.paper else DEFAULT_SIGMA)
        stages = [
            Stage(partial(compute_loss, steps=steps), rows, batch_size, length, lr)
            for steps, length in zip((0, 5 * self.uses("walk")), lengths, strict=True)
        ]
        if not self.paper:
            return self.make_default_plan(stages, MAX_INPUT_NOISE)
        # The authors' code averages the loss over n² entries. Under Adam that is a larger epsilon, and no more.
        return Plan(stages, momentum=0.98, betas=(0.9, 0.99), epsilon=1e-8 * batch_size)


class DIVIDE(MultiViewClusterer):
    __doc__ = f"""Cluster multi-view data by decoupled contrastive learning with high-order random walks.

The method of Lu et al., AAAI 2024.

{MultiViewClusterer.__doc__}"""

    _method = DivideMethod
