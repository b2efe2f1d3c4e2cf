"""The command line, and the list of checks. Only the checks' own processes import any library."""

import argparse
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from time import monotonic

from gpu_check.findings import Finding, failed, skipped, summarise
from gpu_check.runner import Check, run

# Those that are quick once the kernels are compiled come before those that start clusters.
CHECKS = (
    Check("Packages", "gpu_check.installation:check_packages"),
    Check("GPU", "gpu_check.installation:check_gpu", is_required=True),
    Check("Arrays", "gpu_check.local:check_arrays"),
    Check("cuDF", "gpu_check.local:check_cudf", needs=("cudf",)),
    Check("cudf.pandas", "gpu_check.accelerated:check_cudf_pandas", needs=("cudf",)),
    Check("Speed", "gpu_check.speed:check_speed"),
    Check("Cluster", "gpu_check.cluster:check_arrays", needs=("dask_cuda",)),
    Check("dask-cudf", "gpu_check.cluster:check_dask_cudf", needs=("dask_cuda", "dask_cudf")),
    Check("RMM", "gpu_check.cluster:check_rmm", needs=("dask_cuda", "rmm")),
)


def run_all(checks: Sequence[Check], quick: bool, seconds: float) -> Iterator[tuple[str, Finding]]:
    """Yield each check's name with each of its findings, within `seconds` in all.

    One check may take at most half of that time, so one that hangs leaves some for the others.
    """
    end, stopped_by = monotonic() + seconds, None
    for check in checks:
        left = end - monotonic()
        if stopped_by:
            findings = [skipped(f"the {stopped_by} check failed")]
        elif left <= 0:
            findings = [failed("no time was left for it; raise --minutes")]
        else:
            findings = run(check, quick, min(left, seconds / 2))
        if check.is_required and any(finding.status == "FAILED" for finding in findings):
            stopped_by = check.name
        yield from ((check.name, finding) for finding in findings)


def main(arguments: Sequence[str] | None = None, checks: Sequence[Check] = CHECKS) -> int:
    """Run the checks. The exit status is 1 if any of them failed."""
    parser = argparse.ArgumentParser(
        prog="python -m gpu_check", description="Try gpugbm on this machine's GPUs."
    )
    add = parser.add_argument
    add("--quick", action="store_true", help="few and tiny fits, and no times")
    add("--minutes", type=float, default=9, help="for all checks; default: %(default)s")
    add("-o", "--output", type=Path, default="gpu-check.txt", help="default: %(default)s")
    options = parser.parse_args(arguments)

    findings = []
    with options.output.open("w", encoding="utf-8", buffering=1) as report:

        def say(text: str) -> None:
            print(text, flush=True)
            print(text, file=report)

        say(f"gpugbm's GPU check{', with --quick' if options.quick else ''}\n")
        for name, finding in run_all(checks, options.quick, 60 * options.minutes):
            findings.append(finding)
            say(finding.show(name))
        say(f"\n{summarise(findings)}")
    print(f"Wrote {options.output}. Attach it when you report a bug.")
    return int(any(finding.status == "FAILED" for finding in findings))


if __name__ == "__main__":
    # A check runs in a process session of its own, which no signal to this process reaches. So
    # treat these signals like Ctrl-C, which unwinds the stack and ends the check on the way.
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    sys.exit(main())
