"""The command line."""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from bench.libraries import FITS
from bench.options import QUICK, Options
from bench.studies import STUDIES, Run
from bench.workloads import USUAL, WORKLOADS


def _positive(kind: type) -> Callable[[str], Any]:
    def positive_number(text: str) -> Any:
        if not kind(text) > 0:
            raise ValueError
        return kind(text)

    return positive_number


def _make_parser() -> argparse.ArgumentParser:
    studies = "\n".join(f"  {name:9}{study.purpose}" for name, study in STUDIES.items())
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=f"Time gpugbm beside XGBoost, LightGBM and oneDAL.\n\nstudies:\n{studies}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
    )
    add, count, number = parser.add_argument, _positive(int), _positive(float)
    add("study", nargs="?", choices=STUDIES, default="compare", help="default: compare")
    add("--device", choices=("cpu", "cuda"), help="default: cpu")
    usual = f"compare runs {', '.join(USUAL)} (a GPU: the first five)"
    usual += "; limits its own; the other studies tall"
    add("-w", "--workloads", nargs="+", choices=WORKLOADS, help=usual)
    add("-l", "--libraries", nargs="+", choices=FITS, help="default: all that are installed")
    add("-r", "--repeats", type=count, help=f"fits for each median; default: {Options.repeats}")
    add("--budget", type=number, help="seconds in which to fit a local compare's repeats; GPU: 200")
    add("--threads", type=count, help="in all, shared by local workers; default: all cores")
    add("--workers", type=count, help="run on a local Dask cluster of this many")
    add("--scheduler", metavar="ADDRESS", help="run on this Dask cluster")
    add("--scale", type=number, help="a factor on every workload's rows")
    add("--rounds", type=count, help="in place of every workload's own")
    add("--seed", type=int, help="of the data")
    add("--parquet", metavar="FILE", help="your data, fitted with the workloads' settings")
    add("--target", metavar="COLUMN", help="the Parquet file's column to predict")
    add("--no-kernels", dest="kernels", action="store_false", help="skip the time per kernel")
    add("--quick", action="store_true", default=False, help="tiny sizes, whose times mean nothing")
    latest = Path(__file__).with_name("results") / "latest.json"
    add("-o", "--output", type=Path, default=latest, help="default: bench/results/latest.json")
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one study. The exit status is 1 if any fit failed."""
    given = vars(_make_parser().parse_args(arguments))
    study, path, is_quick = given.pop("study"), given.pop("output"), given.pop("quick")
    run = Run(Options(**(QUICK | given if is_quick else given)), path)
    run.study(study)
    print(f"Wrote {path}")
    return int(bool(run.failures))


if __name__ == "__main__":
    sys.exit(main())
