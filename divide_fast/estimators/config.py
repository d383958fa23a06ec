"""Validation of the estimator's parameters, and their resolution into one immutable configuration."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from divide_fast.data import Array
from divide_fast.training.checkpoint import Checkpoint
from divide_fast.training.devices import resolve_device

PARTS = (
    "preparation",
    "sentinels",
    "column_selection",
    "whitening",
    "mixture_metric",
    "links",
    "view_weights",
    "incomplete_rows",
    "neighbour_keys",
    "walk",
    "prepared_views",
    "graph_readout",
)
MAX_CLUSTERS = 1024
MAX_SAMPLE_COUNT = 16384
"""The number of rows that the default recipe is fitted on."""


@dataclass(frozen=True)
class FitConfig:
    """Everything that configures one fit. `parts` holds the enabled names of PARTS, with the preset applied."""

    n_clusters: int | str
    preset: str
    parts: frozenset[str]
    max_steps: int | None
    max_sample_count: int
    view_weights: Sequence[float] | Mapping[str, float] | None
    seed: int
    device: torch.device
    group: dist.ProcessGroup | None
    checkpoint: Checkpoint | None
    verbose: bool

    @property
    def is_paper_preset(self) -> bool:
        return self.preset == "paper"


def _is_integer_in(value: Any, minimum: int, maximum: float = np.inf) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and minimum <= int(value) <= maximum


def _is_collection_of(values: Any, predicate: Callable[[Any], bool]) -> bool:
    return isinstance(values, Collection) and not isinstance(values, str) and all(map(predicate, values))


def _is_view_weights(weights: Any) -> bool:
    values = list(dict(weights).values()) if hasattr(weights, "keys") else weights
    is_numbers = _is_collection_of(values, lambda weight: isinstance(weight, Real) and 0 <= float(weight) < np.inf)
    return weights is None or (is_numbers and any(values))


_CONSTRAINTS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "n_clusters": (
        lambda k: _is_integer_in(k, 1, MAX_CLUSTERS) or k == "auto",
        f"'auto' or an integer from 1 to {MAX_CLUSTERS}",
    ),
    "preset": (lambda preset: preset in ("auto", "paper"), "'auto' or 'paper'"),
    "view_sizes": (
        lambda sizes: sizes is None or _is_collection_of(sizes, lambda size: _is_integer_in(size, 1)),
        "None or a list of positive integers",
    ),
    "max_steps": (lambda steps: steps is None or _is_integer_in(steps, 0), "None or an integer of at least 0"),
    "without": (
        lambda parts: _is_collection_of(parts, PARTS.__contains__),
        f"a list of names among {', '.join(PARTS)}",
    ),
    "view_weights": (_is_view_weights, "None, or a list or dict of non-negative numbers that are not all zero"),
    "random_state": (
        lambda seed: seed is None or _is_integer_in(seed, 0, 2**32 - 1) or isinstance(seed, np.random.RandomState),
        "None, an integer from 0 to 2**32 - 1, or a RandomState",
    ),
    "checkpoint": (lambda path: path is None or isinstance(path, str | os.PathLike), "None or a directory path"),
    "distributed": (
        lambda distributed: not distributed or (dist.is_available() and dist.is_initialized()),
        "False until torch.distributed.init_process_group has been called",
    ),
}


def check_parameters(parameters: dict[str, Any]) -> None:
    for name, value in parameters.items():
        if name in _CONSTRAINTS and not _CONSTRAINTS[name][0](value):
            raise ValueError(f"{name} must be {_CONSTRAINTS[name][1]}, got {value!r}")


def resolve_config(parameters: dict[str, Any]) -> FitConfig:
    """Resolve validated estimator parameters. With `distributed`, every rank gets the seed of rank 0."""
    device = resolve_device(parameters["device"])
    group = dist.group.WORLD if parameters["distributed"] else None
    checkpoint = None if parameters["checkpoint"] is None else Checkpoint(parameters["checkpoint"])
    seeds = [_resolve_seed(parameters["random_state"], checkpoint)]
    if group is not None:
        dist.broadcast_object_list(seeds, group=group, group_src=0, device=device)
    preset_parts = ["walk"] if parameters["preset"] == "paper" else PARTS
    return FitConfig(
        n_clusters=parameters["n_clusters"],
        preset=parameters["preset"],
        parts=frozenset(preset_parts) - set(parameters["without"]),
        max_steps=parameters["max_steps"],
        max_sample_count=MAX_SAMPLE_COUNT,
        view_weights=parameters.get("view_weights"),
        seed=seeds[0],
        device=device,
        group=group,
        checkpoint=checkpoint,
        verbose=parameters["verbose"],
    )


def resolve_view_weights(config: FitConfig, view_names: Sequence[str]) -> Array | None:
    """Return the factors of the views' features, whose squares are proportional to `view_weights`; None to fit them."""
    fractions: Any = config.view_weights
    if fractions is None:
        return None if {"preparation", "view_weights"} <= config.parts else np.ones(len(view_names))
    if hasattr(fractions, "keys"):
        fractions = {str(name): fraction for name, fraction in dict(fractions).items()}
        if fractions.keys() != set(view_names):
            raise ValueError(f"view_weights has the keys {list(fractions)}, but the views are {list(view_names)}")
        fractions = [fractions[name] for name in view_names]
    if len(fractions) != len(view_names):
        raise ValueError(f"view_weights has {len(fractions)} values, but there are {len(view_names)} views")
    # A weight of exactly zero would leave the samples that have only that view without an embedding.
    return np.sqrt(np.array(fractions, float) / max(fractions)).clip(1e-4)


def _resolve_seed(random_state: int | np.random.RandomState | None, checkpoint: Checkpoint | None) -> int:
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if random_state is None and checkpoint:
        random_state = checkpoint.stored_identity().get("random_state")
    return int(np.random.default_rng().integers(2**31) if random_state is None else random_state)
