"""Cluster samples that lack some of their views, impute those views, and assign new samples."""

import numpy as np

from divide_fast import DIVIDE
from divide_fast.metrics import clustering_scores

rng = np.random.default_rng(0)
n_samples, n_train, n_classes = 1200, 1000, 6

# Three noisy nonlinear views of one latent vector.
labels_true = rng.integers(n_classes, size=n_samples)
latents = 1.5 * rng.normal(size=(n_classes, 10))[labels_true] + rng.normal(size=(n_samples, 10))
complete_views = [
    np.tanh(latents @ rng.normal(size=(10, feature_count)) / 4) + 0.3 * rng.normal(size=(n_samples, feature_count))
    for feature_count in (40, 25, 15)
]

# A missing view is a row of NaN. Every sample keeps at least one view.
observed_mask = rng.random((n_samples, 3)) > 0.4
observed_mask[~observed_mask.any(axis=1), 0] = True
views = [np.where(observed_mask[:, [v]], view, np.nan) for v, view in enumerate(complete_views)]
train_views, test_views = [view[:n_train] for view in views], [view[n_train:] for view in views]
print(f"{observed_mask.all(axis=1).mean():.0%} of the samples have all three views")

model = DIVIDE(n_clusters=n_classes, random_state=0).fit(train_views)
print(f"accuracy: {clustering_scores(labels_true[:n_train], model.labels_)['acc']:.1%}")
print(f"accuracy on new samples: {clustering_scores(labels_true[n_train:], model.predict(test_views))['acc']:.1%}")

missing_mask = ~observed_mask[:n_train, 0]
expected = complete_views[0][:n_train][missing_mask]
model_error = np.mean((model.impute(train_views)[0][missing_mask] - expected) ** 2)
mean_error = np.mean((np.nanmean(train_views[0], axis=0) - expected) ** 2)
print(f"mean squared error of the imputed first view: {model_error:.2f} (column means: {mean_error:.2f})")
