"""`divide-fast predict`."""

from argparse import Namespace

from divide_fast.cli import console
from divide_fast.cli.inputs import list_input_paths
from divide_fast.cli.parser import get_reading_options
from divide_fast.estimators import load_model
from divide_fast.io import describe, load_views
from divide_fast.progress import show_stage
from divide_fast.report.results import LABELS_FILE, MODEL_FILE, make_prediction_directory, write_prediction_files
from divide_fast.report.samples import SampleResults
from divide_fast.report.summary import score_known_classes

OUTLIER_LEVEL = 0.05


def run(args: Namespace) -> None:
    directory = make_prediction_directory(args.output, args.force)
    directory.check(list_input_paths(args))
    model = load_model(args.model / MODEL_FILE if args.model.is_dir() else args.model).set_params(verbose=True)
    fitted_schema = {
        view: feature_count if names is None else list(names)
        for view, names, feature_count in zip(model.view_names_, model.feature_names_, model.view_sizes_, strict=True)
    }
    with show_stage("reading the files"):
        data = load_views(*args.files, known=fitted_schema, **get_reading_options(args))
    console.print_info(describe(data))

    labels, confidence, embedding, p_values = model._predict_samples(data)
    write_prediction_files(directory, data.ids, SampleResults(labels, confidence, embedding, p_values=p_values))
    if p_values is not None:
        console.print_info(
            f"{(p_values < OUTLIER_LEVEL).sum():,} of {len(labels):,} samples are unlike the training data "
            f"(p_value < {OUTLIER_LEVEL}; {OUTLIER_LEVEL:.0%} are expected by chance)"
        )
    console.print_scores(score_known_classes(data, labels))
    console.print_info(f"Wrote the clusters to {args.output / LABELS_FILE}")
