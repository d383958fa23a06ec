"""`divide-fast demo`."""

import secrets
import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

from divide_fast.cli.cluster import run_clustering
from divide_fast.data import MultiViewData

INCOMPLETE_FRACTION = 0.2


def run(args: Namespace) -> None:
    if args.output is None:
        args.output = Path(tempfile.gettempdir(), f"divide-fast-demo-{secrets.token_hex(4)}")
    run_clustering(args, load_digit_views, source="sklearn.datasets.load_digits")


def load_digit_views() -> MultiViewData:
    """Return handwritten digits with the image halves as views. INCOMPLETE_FRACTION of them lack one view."""
    digits = load_digits()
    rng = np.random.default_rng(0)
    n = len(digits.target)
    mask = np.ones((n, 2), dtype=bool)
    incomplete_rows = np.flatnonzero(rng.random(n) < INCOMPLETE_FRACTION)
    mask[incomplete_rows, rng.integers(2, size=len(incomplete_rows))] = False
    halves = np.split(np.arange(64), 2)
    return MultiViewData(
        views=[np.where(mask[:, [v]], digits.data[:, pixels], np.nan) for v, pixels in enumerate(halves)],
        mask=mask,
        view_names=["top half", "bottom half"],
        feature_names=[[digits.feature_names[pixel] for pixel in pixels] for pixels in halves],
        labels=digits.target.astype(object),
        notes=["Handwritten digits by E. Alpaydin and C. Kaynak (UCI), as scikit-learn ships them."],
    )
