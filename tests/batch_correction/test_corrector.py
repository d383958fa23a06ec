import numpy as np
import pytest
from scipy.spatial.distance import cdist

from divide_fast.batch_correction import BatchCorrector, group_rows_by_batch, sample_rows_per_batch

COMPONENT_COUNT = 24
EQUAL = [[1, 1, 1, 1]] * 3


def make_batches(proportions, batch_size=150, shift=1.0, interaction=0.0, gains=1.0, view_count=1, seed=0):
    """Return scores, mask, batch and classes. Noise has unit variance, and classes are about 10 apart."""
    rng = np.random.default_rng(seed)
    batch_count, class_count = np.shape(proportions)
    sizes = np.broadcast_to(batch_size, batch_count)
    batch = np.arange(batch_count).repeat(sizes)
    bounds = np.cumsum(proportions, axis=1) / np.sum(proportions, axis=1, keepdims=True)
    labels = np.concatenate([np.searchsorted(b, (np.arange(n) + 0.5) / n) for b, n in zip(bounds, sizes, strict=True)])
    scores = []
    for _ in range(view_count):
        view = 1.5 * rng.normal(size=(class_count, COMPONENT_COUNT))[labels]
        view += rng.normal(size=view.shape)
        view += 1.5 * interaction * rng.normal(size=(batch_count, class_count, COMPONENT_COUNT))[batch, labels]
        view *= np.broadcast_to(gains, batch_count)[batch, None]
        view += 1.5 * shift * rng.normal(size=(batch_count, COMPONENT_COUNT))[batch]
        scores.append(view.astype(np.float32))
    return scores, np.ones((len(batch), view_count), bool), batch, labels


def correct_batches(scores, mask, batch):
    return BatchCorrector.fit(scores, mask, batch, seed=0).transform(scores, mask, batch)


def compute_batch_error(view, batch, labels):
    """Return the largest distance between two batches' means of one class, over the smallest between two classes."""
    pairs = np.unique(np.column_stack([batch, labels]), axis=0)
    means = [view[(batch == b) & (labels == c)].mean(axis=0) for b, c in pairs]
    distances, is_same_class = cdist(means, means), pairs[:, 1] == pairs[:, [1]]
    return distances[is_same_class].max() / distances[~is_same_class].min()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "proportions",
    [
        EQUAL,
        [[9, 1], [1, 9]],
        [[7, 1, 1, 1], [1, 7, 1, 1], [1, 1, 4, 4]],
        [[1, 1, 1, 0], [0, 1, 1, 1], [1, 0, 1, 1]],
        [[1, 1, 1], [0, 0, 1]],
    ],
    ids=["equal", "opposite", "skewed", "absent-classes", "single-class"],
)
def test_offsets_are_removed_for_any_class_proportions(proportions, seed):
    scores, mask, batch, labels = make_batches(proportions, shift=0.7, seed=seed)
    assert compute_batch_error(scores[0], batch, labels) > 0.5
    assert compute_batch_error(correct_batches(scores, mask, batch)[0], batch, labels) < 0.3


@pytest.mark.parametrize("effect", [{"shift": 20}, {"gains": [1, 3, 0.4]}, {"shift": 2, "interaction": 0.3}])
def test_large_offsets_gains_and_class_specific_offsets_are_removed(effect):
    scores, mask, batch, labels = make_batches(EQUAL, **effect)
    [corrected] = correct_batches(scores, mask, batch)
    assert compute_batch_error(corrected, batch, labels) < 0.25
    np.testing.assert_allclose(corrected.mean(axis=0), scores[0].mean(axis=0), atol=1e-3)


@pytest.mark.parametrize("training_batch_count", [2, 3], ids=["new-batch", "known-batch"])
def test_offsets_between_overlapping_classes_are_estimated_precisely(training_batch_count):
    errors = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        _, mask, batch, labels = make_batches([[4, 1, 1], [1, 4, 1], [1, 1, 4]], batch_size=120)
        expected = 3 * np.eye(3, COMPONENT_COUNT)[labels] + rng.normal(size=(len(batch), COMPONENT_COUNT))
        scores = (expected + 2 * rng.normal(size=(3, COMPONENT_COUNT))[batch]).astype(np.float32)
        rows = batch < training_batch_count
        corrector = BatchCorrector.fit([scores[rows]], mask[rows], batch[rows], seed).add_batches([scores], mask, batch)
        residuals = corrector.transform([scores], mask, batch)[0] - expected
        errors.append(np.sqrt(residuals.var(axis=0).sum()))
    assert np.mean(errors) < 0.7  # Registration alone leaves 1.0.


def test_different_proportions_without_a_batch_effect_keep_the_classes_in_position():
    scores, mask, batch, _ = make_batches([[1, 1, 0], [0, 1, 1]], shift=0)
    assert np.linalg.norm(correct_batches(scores, mask, batch)[0] - scores[0], axis=1).max() < 1.5


@pytest.mark.parametrize("batch_count", [1, 2, 10])
def test_a_random_batch_changes_nothing(batch_count):
    scores, mask, _, _ = make_batches(EQUAL, shift=0, view_count=2)
    batch = np.random.default_rng(1).integers(batch_count, size=len(mask))
    np.testing.assert_array_equal(correct_batches(scores, mask, batch), scores)


def test_batches_without_a_shared_view_are_aligned_through_a_third():
    scores, mask, batch, labels = make_batches(EQUAL, batch_size=[300, 250, 80], view_count=2)
    mask[batch == 0, 1] = mask[batch == 1, 0] = False
    mask[np.flatnonzero(batch == 2)[::4], 0] = False
    scores = [view * mask[:, [v]] for v, view in enumerate(scores)]
    for view, observed in zip(correct_batches(scores, mask, batch), mask.T, strict=True):
        assert compute_batch_error(view[observed], batch[observed], labels[observed]) < 0.3
        assert not view[~observed].any()


@pytest.mark.parametrize("batch_size", [12, 200])
def test_a_new_batch_is_aligned_to_the_training_batches(batch_size):
    scores, mask, batch, labels = make_batches([[1, 1, 1], [1, 1, 1], [3, 1, 0]], [150, 150, batch_size], shift=1.5)
    is_known = batch < 2
    corrector = BatchCorrector.fit([scores[0][is_known]], mask[is_known], batch[is_known], seed=0)
    [before] = corrector.transform(scores, mask, batch)
    [after] = corrector.add_batches(scores, mask, batch).transform(scores, mask, batch)
    assert compute_batch_error(after, batch, labels) < 0.45 < compute_batch_error(before, batch, labels)
    np.testing.assert_array_equal(after[is_known], before[is_known])
    assert list(corrector.transforms) == ["0", "1"]


@pytest.mark.parametrize(("batch_count", "batch_size"), [(20, 12), (12, 100)])
def test_many_batches(batch_count, batch_size):
    scores, mask, batch, labels = make_batches([[1, 1]] * batch_count, batch_size)
    assert compute_batch_error(correct_batches(scores, mask, batch)[0], batch, labels) < 0.6


def test_the_result_is_independent_of_row_order_and_of_the_other_rows():
    scores, mask, batch, _ = make_batches(EQUAL)
    corrector = BatchCorrector.fit(scores, mask, batch, seed=0)
    [expected] = corrector.transform(scores, mask, batch)
    rows = np.random.default_rng(0).permutation(len(batch))
    np.testing.assert_allclose(correct_batches([scores[0][rows]], mask, batch[rows])[0], expected[rows], atol=1e-3)
    np.testing.assert_allclose(
        corrector.transform([scores[0][-1:]], mask[-1:], batch[-1:])[0], expected[-1:], atol=1e-4
    )


def test_the_fitted_state_holds_no_single_sample():
    scores, mask, batch, _ = make_batches([[1, 1]] * 4, batch_size=[100, 16, 3, 1])
    scores[0][[0, 100]] += 50 * np.eye(2, COMPONENT_COUNT, dtype=np.float32)  # k-means isolates outliers.
    corrector = BatchCorrector.fit(scores, mask, batch, seed=0)
    assert list(corrector.transforms) == ["0", "1", "2"]
    stored = np.vstack([item.centroids for item in (corrector.reference, *corrector.transforms.values())])
    for samples in (scores[0], corrector.transform(scores, mask, batch)[0]):
        assert cdist(stored * corrector.view_scales[0], samples).min() > 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("batch", [np.arange(40) // 20, np.arange(40), np.arange(40) // 3, np.zeros(40)])
@pytest.mark.parametrize("scale", [0, 1])
def test_degenerate_scores_stay_finite(batch, scale):
    scores = [scale * np.arange(40, dtype=np.float32)[:, None] // 20, np.zeros((40, 2), np.float32)]
    mask = np.column_stack([np.ones(40, bool), np.arange(40) == 0])
    corrector = BatchCorrector.fit(scores, mask, batch, seed=0).add_batches(scores, mask, np.full(40, "new"))
    for names in (batch, np.full(40, "new")):
        assert all(np.isfinite(view).all() for view in corrector.transform(scores, mask, names))


def test_numbers_and_their_text_name_the_same_batch():
    groups = group_rows_by_batch(np.array([1, "a", "1", 1.0, 2.5], dtype=object))
    assert {name: rows.tolist() for name, rows in groups.items()} == {"1": [0, 2, 3], "2.5": [4], "a": [1]}


def test_the_row_sample_is_bounded_and_keeps_small_batches():
    batch = np.zeros(100_000, int)
    batch[50:70] = 1
    assert np.bincount(batch[sample_rows_per_batch(batch, seed=0)]).tolist() == [1024, 20]
