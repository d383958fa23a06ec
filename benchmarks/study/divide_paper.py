"""The experiments of the DIVIDE paper, with `preset="paper"`."""

import numpy as np
import torch

from divide_fast.data.validation import parse_input, select_rows
from study.divide_variants import Variant, make_ablated_estimator
from study.jobs import Job, Study, Table

SEEDS = 3
NONE = {"size": 0}
VARIANTS = {
    "full": Variant(),
    "none": Variant(**NONE),
    **{f"walk {steps}": Variant(size=steps) for steps in (1, 3, 10)},
    "knn 10": Variant(rule="knn", size=10),
    "epsilon": Variant(rule="epsilon", size=0.5),
    **{graph: Variant(graph=graph) for graph in ("self", "swap", "concat")},
    "intra only": Variant(inter=False, decoder=False, **NONE),
    "inter only": Variant(intra=False, decoder=False, **NONE),
    "no decoder, none": Variant(decoder=False, **NONE),
    "no decoder": Variant(decoder=False),
    **{target: Variant(target=target) for target in ("share", "stop")},
    **{f"no decoder, {target}": Variant(decoder=False, target=target) for target in ("share", "stop")},
}


def run(job: Job, study: Study) -> dict[str, float]:
    variant, snapshots = VARIANTS[job.variant], {}
    views, labels_true, mask = study.data(job)
    estimator = make_ablated_estimator(
        variant, study.directory / f"warm-{job.data}-{job.missing}-{job.seed}", snapshots
    )
    model = estimator(labels_true.max() + 1, preset="paper", device=study.device, random_state=job.seed)
    model.fit(views, mask=mask)

    batch = np.random.default_rng(job.seed).permutation(len(labels_true))[:1024]
    encoder = model._encoder
    features = encoder.preprocessor(select_rows(parse_input(views).data, batch))
    inputs = encoder.preprocessor.to_network_inputs(features, encoder.network.feature_counts)
    latents = encoder.network.infer_latents(inputs, torch.from_numpy(mask[batch]))
    if job == Job("divide-paper", "scene15", "full"):
        epochs = {f"epoch {epoch}": embedding[batch] for epoch, embedding in snapshots.items()}
        np.savez(study.directory / "figures.npz", labels_true=labels_true[batch], latent=latents[0].numpy(), **epochs)
    return study.score(labels_true, model.labels_) | {"kl": variant.compute_divergence(latents, labels_true[batch])}


def _make_row(label: str, paper: str, variant: str = "full", data: str = "scene15", missing: float = 0.0):
    return [label, paper, Job("divide-paper", data, variant, missing)]


def _make_table(
    name: str, first: str, rows: list, metrics: tuple[str, ...] = ("acc", "nmi", "ari"), seeds: int = SEEDS
) -> Table:
    measured = " / ".join(metrics).upper()
    return Table(name, [first, f"paper: {measured}", f"ours: {measured}"], rows, metrics, seeds)


TABLES = [
    _make_table(
        "divide-table-1",
        "data",
        [
            _make_row("Scene-15", "49.1 / 48.7 / 31.6"),
            _make_row("Scene-15, 50% missing", "46.8 / 45.7 / 29.1", missing=0.5),
            _make_row("LandUse-21", "32.3 / 39.7 / 18.1", data="landuse21"),
            _make_row("LandUse-21, 50% missing", "30.0 / 35.8 / 16.0", data="landuse21", missing=0.5),
        ],
        seeds=5,
    ),
    _make_table(
        "divide-table-2",
        "false negatives found by",
        [
            _make_row("random walk, 5 steps", "49.1 / 8.2"),
            _make_row("10 nearest neighbors", "48.5 / 22.3", "knn 10"),
            _make_row("epsilon neighborhood", "48.4 / 19.1", "epsilon"),
            _make_row("none", "48.0 / 23.0", "none"),
            *(_make_row(f"random walk, {steps} step{'s' * (steps > 1)}", "", f"walk {steps}") for steps in (1, 3, 10)),
        ],
        ("acc", "kl"),
    ),
    _make_table(
        "divide-table-3",
        "target",
        [
            _make_row("self & swap", "49.1 / 48.7 / 31.6"),
            _make_row("self", "48.7 / 48.5 / 31.2", "self"),
            _make_row("swap", "48.7 / 47.9 / 30.8", "swap"),
            _make_row("concat", "48.1 / 48.1 / 30.5", "concat"),
        ],
    ),
    _make_table(
        "divide-table-4",
        "components",
        [
            _make_row("intra", "39.6 / 39.7 / 22.5", "intra only"),
            _make_row("inter", "43.7 / 43.6 / 26.1", "inter only"),
            _make_row("intra, inter", "47.4 / 46.5 / 29.6", "no decoder, none"),
            _make_row("intra, inter, walk", "48.4 / 47.3 / 30.4", "no decoder"),
            _make_row("intra, inter, decoder", "48.0 / 48.1 / 31.0", "none"),
            _make_row("all four", "49.1 / 48.7 / 31.6"),
        ],
    ),
    _make_table(
        "divide-table-5",
        "decoder and target encoder",
        [
            _make_row("none; shared", "44.0 / 44.3 / 26.7", "no decoder, share"),
            _make_row("none; shared, no gradient", "46.7 / 46.3 / 29.7", "no decoder, stop"),
            _make_row("none; momentum", "48.4 / 47.3 / 30.4", "no decoder"),
            _make_row("decoder; shared", "43.1 / 44.1 / 25.9", "share"),
            _make_row("decoder; shared, no gradient", "47.6 / 45.7 / 28.2", "stop"),
            _make_row("decoder; momentum", "49.1 / 48.7 / 31.6"),
        ],
    ),
    _make_table(
        "divide-figure-3",
        "missing",
        [
            _make_row(
                f"{rate}%",
                {0: "49.1 / 48.7 / 31.6", 50: "46.8 / 45.7 / 29.1"}.get(rate, ""),
                missing=rate / 100,
            )
            for rate in range(0, 100, 10)
        ],
    ),
]
