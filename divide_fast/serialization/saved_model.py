"""The content of a model file, independent of its format version."""

from dataclasses import dataclass
from typing import Any

from divide_fast.data import Array


@dataclass
class SavedModel:
    """`encoder` holds the fields of `Encoder` but its network, and `network` that network's `state_dict`.

    `attributes` and `sample_attributes` are keyed by the estimator's attribute names. The latter has the per-sample
    ones, and is empty unless the model was saved with `include_samples=True`.
    """

    method: str
    parameters: dict[str, Any]
    encoder: dict[str, Any]
    network: dict[str, Array]
    attributes: dict[str, Any]
    sample_attributes: dict[str, Any]
