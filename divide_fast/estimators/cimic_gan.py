"""The CIMIC-GAN estimator: its network sizes and its three steps."""

from functools import partial
from typing import Any

import numpy as np
import torch

from divide_fast.data import Array, make_row_chunks
from divide_fast.estimators.base import MultiViewClusterer
from divide_fast.estimators.training_plan import DEFAULT_LR, Method, Plan, make_lr_schedule
from divide_fast.models.cimic_gan import CimicNetwork
from divide_fast.training.loop import Stage
from divide_fast.training.samples import Samples

BATCH_SIZE = 256
MAX_INPUT_NOISE = 0.25


class CimicMethod(Method):
    name = "CIMICGAN"
    network = CimicNetwork

    def architecture(self) -> dict[str, Any]:
        if self.paper:
            return {"hidden": [1024] * 3, "latent": 128, "dropout": 0.0, "softmax": True}
        return {**self.get_encoder_settings(), "softmax": False}

    def plan(self, network: CimicNetwork) -> Plan:
        """Train on the observed views, then the generators on the incomplete rows, then on the completed data."""
        all_rows, complete = np.arange(len(self.mask)), self.mask.all(1)
        incomplete = all_rows[~complete]
        first_stage_rows = all_rows if self.uses("incomplete_rows") or not complete.any() else all_rows[complete]
        if self.paper:
            lengths = [
                300 * _count_batches(first_stage_rows),
                250 * _count_batches(incomplete),
                200 * _count_batches(incomplete),
            ]
        else:
            half = self.get_default_step_count() // 2
            lengths = [half, half // 3 * bool(len(incomplete)), half]
        lengths = self.scale_stage_lengths(lengths)
        lr = (lambda _: 1e-4) if self.paper else make_lr_schedule(DEFAULT_LR, sum(lengths), decay=True)
        walk = partial(network.compute_loss, steps=5 * self.uses("walk"))
        on_stage_start = partial(_generate_missing_views, network) if lengths[1] else None
        stages = [
            Stage(partial(network.compute_loss, steps=0), first_stage_rows, BATCH_SIZE, lengths[0], lr),
            Stage(network.compute_adversarial_loss, incomplete, BATCH_SIZE, lengths[1], lr, reset_optimizer=True),
            # The paper leaves the complete rows out here. Generated pairs alone undo some of what step 1 learned.
            Stage(
                walk, all_rows, BATCH_SIZE, lengths[2], lr, on_stage_start, reset_optimizer=on_stage_start is not None
            ),
        ]
        return Plan(stages, momentum=0.6) if self.paper else self.make_default_plan(stages, MAX_INPUT_NOISE)


def _count_batches(rows: Array) -> int:
    """Steps per epoch."""
    return max(1, len(rows) // BATCH_SIZE) if len(rows) else 0


def _generate_missing_views(network: CimicNetwork, samples: Samples) -> None:
    for rows in make_row_chunks(len(samples.mask), 1024):
        views = [view[rows].to(samples.device) for view in samples.views]
        generated = network.generate(views, torch.tensor(samples.mask[rows], device=samples.device))
        for view, completed in zip(samples.views, generated, strict=True):
            view[rows] = completed.to(view.device)
    samples.mask = np.ones_like(samples.mask)


class CIMICGAN(MultiViewClusterer):
    __doc__ = f"""Cluster multi-view data by contrastive learning, with a GAN that generates the missing views.

The method of "Self-supervised Image Clustering from Multiple Incomplete Views via Constrastive Complementary
Generation". Its equations are reconstructed from the paper's prose and from COMPLETER (CVPR 2021).

{MultiViewClusterer.__doc__}"""

    _method = CimicMethod
