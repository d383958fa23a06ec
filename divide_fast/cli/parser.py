"""The command's options."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from divide_fast import __version__
from divide_fast.cli import console

METHODS = {"divide": "DIVIDE", "cimic-gan": "CIMICGAN"}

# Keywords of `load_views`, which parses their values itself.
SELECTION_OPTIONS = {
    "views": ("LIST", "the views to use, by number from 0 or by name, such as 0,1 (default: all)"),
    "labels": ("FILE|COLUMN", "known classes, used only for scoring; also FILE:COLUMN, or none"),
    "batch": ("COLUMN|FILE:COLUMN", "each sample's batch, whose effect is removed; it is not a feature"),
    "na_values": ("VALUE,...", "further cell values that mean missing; write --na-values=-999 for a negative one"),
    "mask": ("FILE[:FOLD]", "a file that says which views each sample has; folds count from 0"),
}
REPEATABLE_OPTIONS = {
    "drop": ("COLUMN,...", "columns that are not features"),
    "categorical": ("COLUMN,...", "columns to read as categories, even if they hold numbers"),
    "id_column": ("NAME|none", "the column of sample IDs; none matches rows by position"),
    "samples_in": ("rows|columns", "which way the samples run"),
    "header": ("LINE|none", "the line, from 1, that holds the column names"),
    "decimal": ("point|comma", "the decimal mark"),
    "encoding": ("NAME", "the encoding of text files (default: UTF-8)"),
    "layer": ("NAME|raw", "the AnnData layer to read instead of X"),
    "pivot": ("SAMPLE,FEATURE,VALUE[,VIEW]", "the columns of a long table, which has one row per value"),
}


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        console.print_exception(ValueError(f"{message} (see {self.prog} --help)"))
        self.exit(2)


def build_parser() -> ArgumentParser:
    parser = _Parser(prog=console.PROGRAM, description="Cluster samples described by several views, some missing.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(name: str, help_text: str) -> ArgumentParser:
        subparser = commands.add_parser(name, help=help_text, description=f"{help_text[0].upper()}{help_text[1:]}.")
        subparser.add_argument("--traceback", action="store_true", help="print the traceback of an error")
        return subparser

    cluster = add_command("cluster", "cluster the samples in your files, and write a report")
    _add_input_options(cluster)
    _add_output_options(cluster, "results")
    _add_training_options(cluster, n_clusters="auto")

    predict = add_command("predict", "assign new samples to the clusters of a saved model")
    predict.add_argument("model", type=Path, metavar="MODEL", help="model.safetensors, or the directory that holds it")
    _add_input_options(predict)
    _add_output_options(predict, "predictions")

    demo = add_command("demo", "cluster handwritten digits that lack some of their views")
    _add_output_options(demo, None)
    _add_training_options(demo, n_clusters=10)

    add_command("info", "show the back ends, instruction set and devices")
    return parser


def get_reading_options(args: Namespace) -> dict[str, Any]:
    """Return the keyword arguments for `load_views` that were given."""
    options = {name: getattr(args, name) for name in (*SELECTION_OPTIONS, *REPEATABLE_OPTIONS)}
    return {name: value for name, value in options.items() if value is not None}


def _add_input_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "files",
        nargs="+",
        metavar="FILE",
        help="tables (CSV, TSV, Excel, Parquet, GCT, GEO), .mat, .npz, .npy, .h5ad, .h5mu, .zarr or 10x",
    )
    group = parser.add_argument_group(
        "reading the files",
        "The options from --id-column on take VALUE for every file, or FILE=VALUE for one.",
    )
    for name, (metavar, help_text) in (SELECTION_OPTIONS | REPEATABLE_OPTIONS).items():
        action = "append" if name in REPEATABLE_OPTIONS else "store"
        group.add_argument(f"--{name.replace('_', '-')}", action=action, metavar=metavar, help=help_text)


def _add_output_options(parser: ArgumentParser, default: str | None) -> None:
    help_text = f"the directory to write to (default: {default or 'a new temporary one'})"
    parser.add_argument("-o", "--output", type=Path, default=default, metavar="DIR", help=help_text)
    parser.add_argument("--force", action="store_true", help="replace earlier results in that directory")


def _add_training_options(parser: ArgumentParser, n_clusters: int | str) -> None:
    add_option = parser.add_argument_group("training").add_argument
    add_option(
        "-k",
        "--n-clusters",
        type=lambda text: text if text == "auto" else _make_integer_parser(1)(text),
        default=n_clusters,
        metavar="K",
        help="the number of clusters, or auto to choose it from the data (default: %(default)s)",
    )
    add_option("--method", choices=METHODS, default="divide", help="the method to train (default: divide)")
    add_option(
        "--preset",
        choices=["auto", "paper"],
        default="auto",
        help="paper is the published recipe (default: auto)",
    )
    add_option(
        "--view-weights",
        type=_parse_view_weights,
        metavar="W,...|NAME=W,...",
        help="the views' relative weights, such as 2,1 or rna=2,protein=1 (default: fitted to the data)",
    )
    add_option(
        "--seed",
        type=_make_integer_parser(0, 2**32 - 1),
        default=0,
        metavar="S",
        help="the random seed (default: 0)",
    )
    add_option("--device", default="auto", metavar="D", help="auto, cpu, cuda or cuda:N (default: auto)")
    add_option(
        "--max-steps", type=_make_integer_parser(0), metavar="N", help="train for N steps, instead of the preset's"
    )
    add_option("--checkpoint", metavar="DIR", help="save progress in DIR, and resume from it")
    add_option(
        "--include-samples",
        action="store_true",
        help="also store each sample's ID, cluster and embedding in model.safetensors, as recluster needs",
    )


def _parse_view_weights(text: str) -> list[float] | dict[str, float]:
    items = [item.rpartition("=") for item in text.split(",")]
    names = [name.strip() for name, _, _ in items]
    with suppress(ValueError):
        weights = [float(weight) for _, _, weight in items]
        if not any(names):
            return weights
        if all(names) and len(set(names)) == len(names):
            return dict(zip(names, weights, strict=True))
    raise ArgumentTypeError(f"must be one number per view, as 2,1 or rna=2,protein=1, got {text!r}")


def _make_integer_parser(minimum: int, maximum: int | None = None) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum or (maximum is not None and int(text) > maximum):
            bounds = f"of {minimum} or more" if maximum is None else f"from {minimum} to {maximum}"
            raise ArgumentTypeError(f"must be an integer {bounds}, got {text!r}")
        return int(text)

    return parse_integer
