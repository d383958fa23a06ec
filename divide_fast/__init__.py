"""A fused random-walk contrastive loss, and multi-view clustering with missing views."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from divide_fast.data import MultiViewData
    from divide_fast.diagnostics import ClusteringWarning
    from divide_fast.estimators import CIMICGAN, DIVIDE
    from divide_fast.io import load_views
    from divide_fast.ops import ClipLoss, NTXentLoss, RandomWalkLoss, SupConLoss, random_walk_loss, transition_matrix

__version__ = "0.2.0"
__all__ = [
    "CIMICGAN",
    "DIVIDE",
    "ClipLoss",
    "ClusteringWarning",
    "MultiViewData",
    "NTXentLoss",
    "RandomWalkLoss",
    "SupConLoss",
    "load_views",
    "random_walk_loss",
    "transition_matrix",
]

# Names load on first use: the loss never pays for scikit-learn, nor `--help` for torch.
_MODULE_NAMES = {
    "CIMICGAN": "estimators",
    "ClusteringWarning": "diagnostics",
    "DIVIDE": "estimators",
    "ClipLoss": "ops",
    "MultiViewData": "data",
    "NTXentLoss": "ops",
    "RandomWalkLoss": "ops",
    "SupConLoss": "ops",
    "load_views": "io",
    "random_walk_loss": "ops",
    "transition_matrix": "ops",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULE_NAMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
