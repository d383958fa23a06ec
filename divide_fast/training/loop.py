"""The loop: stages of steps, each a batch, a loss and an update."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from divide_fast.data import Array
from divide_fast.models.network import Batch, Network
from divide_fast.ops.layers.stack import Workspace
from divide_fast.progress import enable_progress, track_progress
from divide_fast.training.checkpoint import Checkpoint
from divide_fast.training.cuda_graph import GraphedStep, Step
from divide_fast.training.devices import use_device
from divide_fast.training.optimizer import Optimizer
from divide_fast.training.samples import Samples, iterate_batches

BLOCK_STEP_COUNT = 50  # steps whose random numbers are drawn in one call


@dataclass
class Stage:
    """`step_count` updates on batches of `rows`. `lr` maps the fit's step index to a learning rate.

    `on_stage_start` may rewrite the samples using the current network. `reset_optimizer` clears Adam's moments.
    """

    loss: Callable[[Batch], Tensor]
    rows: Array
    batch_size: int
    step_count: int
    lr: Callable[[int], float]
    on_stage_start: Callable[[Samples], None] | None = None
    reset_optimizer: bool = False


class Trainer:
    """Runs the stages. With a process `group`, each rank takes a slice of every batch."""

    def __init__(
        self,
        network: Network,
        optimizer: Optimizer,
        samples: Samples,
        stages: Sequence[Stage],
        seed: int,
        group: Any = None,
    ) -> None:
        self.network, self.optimizer, self.samples, self.stages = network, optimizer, samples, stages
        self.seed, self.group = seed, group
        self.rank, self.world_size = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
        self.workspace = Workspace(samples.device)
        self.losses = optimizer.master.new_zeros(sum(stage.step_count for stage in stages))
        self.global_step = 0
        self.stage_start_weights: dict[str, Tensor] = {}  # the weights that the current stage's `on_stage_start` saw

    def _get_weights(self) -> dict[str, Tensor]:
        return {"master": self.optimizer.master, "ema": self.optimizer.ema} | dict(self.network.named_buffers())

    def _list_updated_tensors(self) -> list[Tensor]:
        optimizer = self.optimizer
        state = self._get_weights() | optimizer.state()
        return [*state.values(), optimizer.working, optimizer.working_ema, optimizer.grad]

    def state(self) -> dict[str, Tensor]:
        progress = {"losses": self.losses, "global_step": torch.tensor(self.global_step)}
        stage_start = {f"stage_start.{name}": tensor for name, tensor in self.stage_start_weights.items()}
        return self._get_weights() | self.optimizer.state() | progress | stage_start

    def restore(self, state: dict[str, Tensor]) -> None:
        self.global_step = int(state["global_step"])
        self.stage_start_weights = {
            name.removeprefix("stage_start."): state[name] for name in state if name.startswith("stage_start.")
        }
        self._copy(state, self._get_weights() | self.optimizer.state() | {"losses": self.losses})

    def _copy(self, source: dict[str, Tensor], destination: dict[str, Tensor]) -> None:
        for name, tensor in destination.items():
            tensor.copy_(source[name])
        self.optimizer.sync_working_copy()

    def run(self, checkpoint: Checkpoint | None = None, verbose: bool = False, until: int | None = None) -> None:
        """Train to the end, or to step `until`, from the checkpoint if there is one."""
        if checkpoint:
            self._resume(checkpoint)
        saver = checkpoint if self.rank == 0 else None
        until = len(self.losses) if until is None else until
        with enable_progress(verbose and self.rank == 0), use_device(self.samples.device):
            for _ in track_progress(self._iterate_steps(until), "training", total=until, initial=self.global_step):
                if saver and saver.is_due():
                    self._check_finite()
                    saver.save(self.state())
        self._broadcast_statistics()
        if saver:
            saver.save(self.state())

    def _resume(self, checkpoint: Checkpoint) -> None:
        states = [checkpoint.load() if self.rank == 0 else None]
        if self.group is not None:
            dist.broadcast_object_list(states, group=self.group, group_src=0, device=self.samples.device)
        if states[0]:
            self.restore(states[0])

    def _iterate_steps(self, until: int) -> Iterator[None]:
        """Yield after each step."""
        first = 0
        for stage_index, stage in enumerate(self.stages):
            if self.global_step < (end := min(first + stage.step_count, until)):
                yield from self._iterate_stage(stage_index, first, end)
                self._check_finite()
            first += stage.step_count

    def _iterate_stage(self, stage_index: int, first: int, end: int) -> Iterator[None]:
        stage = self.stages[stage_index]
        self._start_stage(stage, resumed=self.global_step > first)
        step: Step = partial(self._step, stage, bool(self.samples.mask[stage.rows].all()))
        if self.samples.device.type == "cuda" and self.group is None:
            step = GraphedStep(step, self._list_updated_tensors())

        for tensors in islice(self._iterate_inputs(stage_index, self.global_step - first), end - self.global_step):
            self.optimizer.lr.fill_(stage.lr(self.global_step))
            self.losses[self.global_step] = step(tensors)
            self.global_step += 1
            yield

    def _iterate_inputs(self, stage_index: int, start: int) -> Iterator[list[Tensor]]:
        """Yield this rank's inputs for the stage's steps from index `start` on. They do not depend on `start`."""
        stage = self.stages[stage_index]
        size = min(stage.batch_size, len(stage.rows))
        first_block, skip_count = divmod(start, BLOCK_STEP_COUNT)
        batches = iterate_batches(stage.rows, size, (self.seed, stage_index), first_block * BLOCK_STEP_COUNT)
        for block in count(first_block):
            rows = np.stack([*islice(batches, BLOCK_STEP_COUNT)])
            local_rows = rows[:, self.rank :: self.world_size] if size >= 2 * self.world_size else rows
            rng = np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=(stage_index, block, self.rank)))
            yield from islice(self.samples.draw_batches(local_rows, rng), skip_count, None)
            skip_count = 0

    def _start_stage(self, stage: Stage, resumed: bool) -> None:
        if stage.reset_optimizer and not resumed:
            self.optimizer.reset_moments()
        if stage.on_stage_start is None:
            return
        self._broadcast_statistics()
        current = {name: tensor.clone() for name, tensor in self._get_weights().items()}
        if not resumed:
            self.stage_start_weights = current
        self._copy(self.stage_start_weights, self._get_weights())
        stage.on_stage_start(self.samples)
        self._copy(current, self._get_weights())

    def _step(self, stage: Stage, complete: bool, tensors: list[Tensor]) -> Tensor:
        views, queries, keys, mask, seed = self.samples.unpack_batch(tensors)
        self.workspace.start_step(seed)
        loss = stage.loss(Batch(views, queries, keys, None if complete else mask, self.workspace, self.group))
        loss.backward()
        if self.group is not None:
            dist.all_reduce(self.optimizer.grad.div_(self.world_size), group=self.group)
        self.optimizer.step()
        return loss.detach()

    def _broadcast_statistics(self) -> None:
        """Broadcast rank 0's batch statistics, so that all hold the same model."""
        if self.group is not None:
            for buffer in self.network.buffers():
                dist.broadcast(buffer, group=self.group, group_src=0)

    def _check_finite(self) -> None:
        if not (self.losses.sum() + self.optimizer.master.sum()).isfinite():
            raise RuntimeError(
                f"training diverged: the loss or the weights are not finite after step {self.global_step}"
            )
