"""The scikit-learn estimators."""

import os

from divide_fast.estimators.base import MultiViewClusterer
from divide_fast.estimators.cimic_gan import CIMICGAN
from divide_fast.estimators.divide import DIVIDE
from divide_fast.serialization.model_file import read_model

__all__ = ["CIMICGAN", "DIVIDE", "MultiViewClusterer", "load_model"]


def load_model(path: str | os.PathLike[str]) -> MultiViewClusterer:
    """Read a saved model of either method."""
    model = read_model(path)
    return (CIMICGAN if model.method == CIMICGAN._method.name else DIVIDE)._restore(model, path)
