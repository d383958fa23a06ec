"""Run the experiments behind the docs' accuracy tables, and write those tables.

    python benchmarks/experiments.py run --data DIR [TABLE...]
    python benchmarks/experiments.py publish [TABLE...]

Each finished fit is kept, so a run resumes where it stopped, and several copies can share the work.
"""

import argparse
import re
from fnmatch import fnmatch
from pathlib import Path

from study import cimic_paper, defaults, divide_paper, figures, imputation
from study.jobs import Study, Table

ROOT = Path(__file__).resolve().parents[1]
KINDS = {
    "defaults": defaults,
    "imputation": imputation,
    "divide-paper": divide_paper,
    "cimic-paper": cimic_paper,
}
TABLES = [table for module in KINDS.values() for table in module.TABLES]


def publish(study: Study, tables: list[Table]) -> None:
    """Rewrite each table after its `<!-- name -->` line in the docs, and draw the figures."""
    for page in (ROOT / "docs").glob("*.md"):
        text = page.read_text(encoding="utf-8")
        for table in tables:
            if any(study.path(job).exists() for job in table.jobs()):
                marker = f"<!-- {table.name} -->\n"
                text = re.sub(rf"{marker}(\|.*\n)*", marker + study.markdown(table), text)
        page.write_text(text, encoding="utf-8")
    if any(job.kind == "divide-paper" and study.path(job).exists() for table in tables for job in table.jobs()):
        figures.draw(study, ROOT / "docs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["run", "show", "publish"])
    parser.add_argument("tables", nargs="*", default=["*"], help="names or patterns; all tables by default")
    parser.add_argument("--data", type=Path, default=Path("data"), help="the directory that holds npz/")
    parser.add_argument("--results", type=Path, default=ROOT / "results" / "experiments")
    parser.add_argument("--device", default="cpu", help="where to train, such as cuda")
    args = parser.parse_intermixed_args()
    args.results.mkdir(parents=True, exist_ok=True)
    study = Study(args.data, args.results, args.device)
    tables = [table for pattern in args.tables for table in TABLES if fnmatch(table.name, pattern)]
    if args.action == "publish":
        publish(study, tables)
        return
    if args.action == "run":
        # Seed by seed, so that an unfinished run already has every cell.
        for job in sorted((job for table in tables for job in table.jobs()), key=lambda job: job.seed):
            study.run(job, KINDS[job.kind].run)
    for table in tables:
        print(f"{table.name}\n{study.markdown(table)}")


if __name__ == "__main__":
    main()
