"""A test for valleys between the components of a Gaussian mixture, which is fitted without the samples that it counts.

The other tests search fixed projections. A mixture finds the directions that separate overlapping groups, and pools the
evidence of all their boundaries. The mixture only proposes where to count, so the null hypothesis is not a Gaussian: it
is any density whose reciprocal is convex along the proposed lines, such as a uniform, skewed or heavy-tailed one.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.special import ndtr

from divide_fast.cluster import mixture_search
from divide_fast.data import Array
from divide_fast.linalg.kmeans import run_kmeans
from divide_fast.linalg.mixture import Mixture, fit_mixture

FOLD_COUNT = 5
COMPONENT_COUNTS = (2, 3, 4, 5, 7, 10, 15, 24)
MIN_ROWS_PER_COMPONENT = 12
MAX_ROWS_PER_COMPONENT = 1024
EM_ITERATIONS = 12
WINDOW_STD = 0.17
"""The width of the counting windows, as a fraction of the distance between two components."""
MIN_PAIR_Z = 0.5
OVERFIT_PENALTY = 10
MIN_SCREENING_Z = 1.5


def compute_mixture_p_value(point_sets: Sequence[tuple[Array, int]], seed: int) -> float:
    """Test the most promising mixture of any of `point_sets` for valleys.

    Each item has principal component scores, with rows in random order, and the number of leading columns that have
    more variance than noise. Only one mixture is tested, since cross-fitting them all would be slow.
    """
    candidates = [candidate for item in point_sets for candidate in _iterate_candidates(*item)]
    z_scores = [_screen_candidate(points, count, seed) for points, count in candidates]
    if max(z_scores, default=0) < MIN_SCREENING_Z:
        return 1.0
    points, count = candidates[int(np.argmax(z_scores))]
    return _cross_validate(points, lambda rows: _fit_from_kmeans(points[rows], count, seed))


def compute_whitened_mixture_p_value(columns: Array, seed: int) -> float:
    """Test a mixture of the whitened `columns` for valleys. It finds the groups that a dominant factor hides."""
    if len(columns) < mixture_search.MIN_ROWS:
        return 1.0
    search = mixture_search.MixtureSearch.from_rows(torch.from_numpy(columns[: mixture_search.MAX_ROWS]), seed)
    mixture, points = search.select(), search.points.numpy()
    if mixture is None:
        return 1.0
    # A new search would often miss the groups. Refining all rows' labels on the training rows removes the held-out
    # rows' effect on the parameters, and the penalty in `select` excludes an optimum that only noise created.
    return _cross_validate(
        points, lambda rows: replace(search, points=search.points[rows]).refine(mixture.memberships[:, rows])
    )


def _cross_validate(points: Array, fit: Callable[[Array], Mixture]) -> float:
    """Return the p-value of the valleys. Each fold is counted in the mixture that `fit` gives for the others' rows."""
    windows = []
    for fold in np.array_split(np.arange(len(points)), FOLD_COUNT):
        rows, training_count = np.roll(np.arange(len(points)), -fold[-1] - 1), len(points) - len(fold)
        windows.append(_count_windows(points[rows], training_count, fit(rows[:training_count]))[training_count:])
    return float(ndtr(-_compute_z(np.vstack(windows))))


def _iterate_candidates(points: Array, factor_count: int) -> Iterator[tuple[Array, int]]:
    """Yield points and a number of components: in as many dimensions as the means can span, and in all the factors."""
    row_count, column_count = points.shape
    for count in COMPONENT_COUNTS:
        if count * MIN_ROWS_PER_COMPONENT <= row_count and count <= 2 * factor_count + 4:
            for dimension in {min(count - 1, column_count), min(factor_count + 1, column_count)}:
                yield np.array(points[: count * MAX_ROWS_PER_COMPONENT, :dimension], np.float32), count


def _screen_candidate(points: Array, component_count: int, seed: int) -> float:
    """Return the z-score on the training points, less a penalty for the valleys that overfitting creates."""
    mixture = _fit_from_kmeans(points, component_count, seed)
    z_score = _compute_z(_count_windows(points, len(points), mixture))
    return z_score - float(np.sqrt(OVERFIT_PENALTY * component_count * points.shape[1] / len(points)))


def _count_windows(points: Array, training_count: int, mixture: Mixture) -> Array:
    """Return each point's weight at the denser center, the midpoint and the other center, summed over the valleys.

    `mixture` and its valleys come from the first `training_count` points.
    """
    means, precision = mixture.means.numpy(), mixture.precision.numpy()
    products = means @ precision @ means.T
    scores = points @ precision @ means.T - products.diagonal() / 2
    distances = products.diagonal() + products.diagonal()[:, None] - 2 * products
    totals = np.zeros((len(points), 3))
    for first, second in zip(*minimum_spanning_tree(distances.clip(0)).nonzero(), strict=True):
        # The points that no third component claims form a convex set, so selecting them creates no valley.
        others = np.delete(scores, [first, second], 1).max(1, initial=-np.inf)
        rows = np.flatnonzero(others < (scores[:, first] + scores[:, second]) / 2)
        positions = (scores[rows, first] - scores[rows, second]) / distances[first, second]
        windows = np.exp(-np.square(np.square((positions[:, None] - [-0.5, 0, 0.5]) / WINDOW_STD)).clip(max=50) / 2)
        training_windows = windows[rows < training_count]
        if _compute_z(training_windows) > MIN_PAIR_Z:
            sums = training_windows.sum(0)
            totals[rows] += windows if sums[0] > sums[2] else windows[:, ::-1]
    return totals


def _compute_z(windows: Array) -> float:
    """Return the z-score by which the midpoint's count is below the harmonic mean of the centers' counts."""
    first, _, second = windows.sum(0) + 1e-9
    gradient = np.array([2 * second**2, -((first + second) ** 2), 2 * first**2]) / (first + second) ** 2
    contrasts = windows @ gradient
    return float(contrasts.sum() / np.sqrt(contrasts @ contrasts + 1))


def _fit_from_kmeans(points: Array, component_count: int, seed: int) -> Mixture:
    tensor = torch.from_numpy(points)
    runs = run_kmeans(tensor, component_count, seed, run_count=3, max_iterations=10)
    labels = runs.labels[runs.inertia.argmin(), None]
    return fit_mixture(tensor, labels, component_count, EM_ITERATIONS, prior_count=2 * points.shape[1])
