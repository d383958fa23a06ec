"""Print the tables of docs/cpu.md from runs of test_loss_speed.py: loss_tables.py RUN.json [RUN.json ...]."""

import json
import sys
from collections import defaultdict
from pathlib import Path

PYTORCH_WALKS = {"paper": "paper's formula", "compiled": "compiled", "kept": "`M` stored", "attention": "attention"}

tables = defaultdict(lambda: defaultdict(dict))  # table -> row -> column -> measurement
for path in sys.argv[1:]:
    for run in json.loads(Path(path).read_text())["benchmarks"]:
        if "table" in (info := run["extra_info"]):
            tables[info["table"]][info["row"]][info["column"]] = info | {"seconds": run["stats"]["min"]}


def format_milliseconds(row, column):
    if column not in row:
        return ""
    value = row[column]["seconds"] * 1e3
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def format_speedup(row, *other_columns):
    times = [row[column]["seconds"] for column in other_columns if column in row]
    return f"{min(times) / row['auto']['seconds']:.1f}x" if times else ""


def print_table(table, header, format_cells):
    if table not in tables:
        return
    lines = [header, ["---"] * len(header), *([name, *format_cells(row)] for name, row in tables[table].items())]
    print(*(f"| {' | '.join(line)} |" for line in lines), "", sep="\n")


def print_comparison(table, row_title, baselines):
    """Print our time, and each baseline's time with our speedup over it."""
    print_table(
        table,
        [row_title, "ours", *(title for name in baselines.values() for title in (name, "speedup"))],
        lambda row: [
            format_milliseconds(row, "auto"),
            *(
                format_cell(row, column)
                for column in baselines
                for format_cell in (format_milliseconds, format_speedup)
            ),
        ],
    )


print_comparison("modules", "loss, n x d", {"eager": "eager", "transposed": "eager, one score matrix"})
print_table(
    "walk",
    ["embeddings, n x d", "ours", *PYTORCH_WALKS.values(), "speedup over the fastest"],
    lambda row: [
        *(format_milliseconds(row, column) for column in ("auto", *PYTORCH_WALKS)),
        format_speedup(row, *PYTORCH_WALKS),
    ],
)
print_comparison("variants", "change", {"torch": '`backend="torch"`'})
print_comparison("transition", "size", {"matrix_power": "`torch.matrix_power`"})
print_table("memory", ["n", "MB beyond the inputs"], lambda row: [f"{row['auto']['megabytes']:.0f}"])
