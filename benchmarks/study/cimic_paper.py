"""The experiments of the CIMIC-GAN paper, with `preset="paper"`."""

from dataclasses import dataclass

from divide_fast import CIMICGAN
from divide_fast.estimators.cimic_gan import CimicMethod
from divide_fast.models.cimic_gan import CimicNetwork
from study.jobs import Job, Study, Table

SHORTENED = 10


@dataclass(frozen=True)
class Variant:
    consistency: float = 1.0
    reconstruction: float = 0.1
    prediction: float = 0.1
    gan: bool = True
    momentum: float = 0.6
    shortened: int = SHORTENED


MODULES = {
    "reconstruction": Variant(0, 0.1, 0, gan=False),
    "prediction": Variant(0, 0, 0.1, gan=False),
    "consistency": Variant(1, 0, 0, gan=False),
    "reconstruction, prediction": Variant(0, 0.1, 0.1, gan=False),
    "reconstruction, consistency": Variant(1, 0.1, 0, gan=False),
    "prediction, consistency": Variant(1, 0, 0.1, gan=False),
    "all three": Variant(gan=False),
    "all three and the GAN": Variant(),
}
SETTINGS = {
    **{f"momentum {value}": Variant(momentum=value) for value in (0.1, 0.99)},
    **{f"reconstruction weight {value}": Variant(reconstruction=value) for value in (0.001, 10)},
    **{f"prediction weight {value}": Variant(prediction=value) for value in (0.001, 10)},
    "three views": Variant(),
}
VARIANTS = {"full": Variant(shortened=1), **MODULES, **SETTINGS}


def run(job: Job, study: Study) -> dict[str, float]:
    variant = VARIANTS[job.variant]

    class Network(CimicNetwork):
        consistency_weight = variant.consistency
        reconstruction_weight, prediction_weight = variant.reconstruction, variant.prediction

    class Method(CimicMethod):
        network = Network

        def scale_stage_lengths(self, lengths: list[int]) -> list[int]:
            return [length // variant.shortened * (variant.gan or step == 0) for step, length in enumerate(lengths)]

        def plan(self, network):
            plan = super().plan(network)
            plan.momentum = variant.momentum
            return plan

    views, labels_true, mask = study.data(job, all_views=job.variant == "three views")
    estimator = type("AblatedCIMICGAN", (CIMICGAN,), {"_method": Method})
    model = estimator(labels_true.max() + 1, preset="paper", device=study.device, random_state=job.seed)
    return study.score(labels_true, model.fit_predict(views, mask=mask))


def _make_job(variant: str = "all three and the GAN", missing: float = 0.5, data: str = "scene15") -> Job:
    return Job("cimic-paper", data, variant, missing)


def _make_table(name: str, first: str, rows: list) -> Table:
    return Table(name, [first, "ACC / NMI / ARI"], rows, ("acc", "nmi", "ari"), seeds=2)


TABLES = [
    Table(
        "cimic-main",
        ["data, 50% missing", "DCP, as published", "ours: ACC / NMI / ARI"],
        [
            ["Scene-15", "39.5 / 42.4 / 23.5", _make_job("full")],
            ["LandUse-21", "22.2 / 27.0 / 10.4", _make_job("full", data="landuse21")],
        ],
        ("acc", "nmi", "ari"),
        seeds=3,
    ),
    _make_table("cimic-modules", "losses", [[name, _make_job(name)] for name in MODULES]),
    _make_table(
        "cimic-missing",
        "missing",
        [[f"{rate:.0%}", _make_job(missing=rate)] for rate in (0.0, 0.3, 0.5, 0.7, 0.9, 1.0)],
    ),
    _make_table("cimic-settings", "change", [["none", _make_job()], *([name, _make_job(name)] for name in SETTINGS)]),
]
