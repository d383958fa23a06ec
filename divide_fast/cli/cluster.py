"""`divide-fast cluster`."""

import time
import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import divide_fast
from divide_fast.cli import console
from divide_fast.cli.distributed import open_process_group
from divide_fast.cli.inputs import list_input_paths
from divide_fast.cli.parser import METHODS, get_reading_options
from divide_fast.data import MultiViewData
from divide_fast.diagnostics import ClusteringWarning
from divide_fast.io import describe, load_views
from divide_fast.progress import show_stage
from divide_fast.report.results import REPORT_FILE, make_fit_directory, write_fit_files
from divide_fast.report.samples import SampleResults


def run(args: Namespace) -> None:
    reading_options = get_reading_options(args)
    source = {"files": args.files, **reading_options}
    run_clustering(args, lambda: load_views(*args.files, **reading_options), source, list_input_paths(args))


def run_clustering(
    args: Namespace, load_data: Callable[[], MultiViewData], source: object, inputs: Sequence[Path] = ()
) -> None:
    """Load the data, fit, and write the results. `source` is stored as `input` in summary.json."""
    is_main_rank = console.get_rank() == 0
    directory = make_fit_directory(args.output, args.force)
    with open_process_group(args.device) as device:
        if is_main_rank:
            directory.check(inputs)
        with show_stage("reading the files"):
            data = load_data()
        console.print_info(describe(data))
        model = getattr(divide_fast, METHODS[args.method])(
            n_clusters=args.n_clusters,
            preset=args.preset,
            view_weights=args.view_weights,
            device=device,
            random_state=args.seed,
            max_steps=args.max_steps,
            checkpoint=args.checkpoint,
            distributed=console.is_distributed(),
            verbose=is_main_rank,
        )
        start_time = time.perf_counter()
        with warnings.catch_warnings(action="ignore", category=ClusteringWarning):  # Printed last, from `warnings_`.
            model.fit(data)
        seconds = round(time.perf_counter() - start_time, 3)
    if is_main_rank:
        details = {"input": source, "seconds": seconds}
        summary = write_fit_files(directory, model, data, SampleResults.from_fit(model), args.include_samples, details)
        _print_summary(summary)
        console.print_info(f"Wrote the results; open {args.output / REPORT_FILE}")


def _print_summary(summary: dict[str, Any]) -> None:
    count = summary["n_clusters"]
    suffix = " (their number chosen from the data)" if summary["settings"]["n_clusters"] == "auto" and count > 1 else ""
    console.print_info(f"Found {count} cluster{'s' * (count != 1)}{suffix} in {summary['seconds']:.1f} s")
    if count > 1:
        stability = [value or 0.0 for value in summary["stability"]]
        console.print_info(f"Stability under resampling: {min(stability):.2f} to {max(stability):.2f}")
    console.print_scores(summary)
    for message in summary["warnings"]:
        console.print_warning(message)
