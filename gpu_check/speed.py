"""The benchmark's tall workload, at a size that fills a GPU and suits a small one."""

from collections.abc import Iterator
from dataclasses import replace

from bench import tables, workloads
from bench.compare import compare
from bench.libraries import fit_gpugbm
from bench.options import Options
from gpu_check.findings import Finding, passed, passed_unless, skipped
from gpu_check.runner import explain_absence

_FULL = Options(device="cuda", workloads=("tall",), scale=0.2, budget=30, kernels=False)
_QUICK = replace(_FULL, scale=0.0001, rounds=1, repeats=1)
_N_COMPARED_ROUNDS = 5  # the CPU would take long over all of them


def check_speed(quick: bool) -> Iterator[Finding]:
    options = _QUICK if quick else _FULL
    yield _compare_with_cpu(options)
    absence = _explain_no_xgboost()
    peers = () if absence else ("xgboost",)
    (record,) = compare(replace(options, libraries=("gpugbm", *peers)))
    if failures := tables.failures(record):
        yield passed_unless(f"a timed fit of {tables.title(record)}", failures)
    else:
        yield passed(
            f"{tables.title(record)}; too small to time" if quick else tables.comparison(record)
        )
    if absence:
        yield skipped(f"the fit of XGBoost, as {absence}")


def _compare_with_cpu(options: Options) -> Finding:
    """Compare a large fit, as the other checks' are too small to show races between GPU blocks."""
    (problem,) = workloads.choose(replace(options, rounds=options.rounds or _N_COMPARED_ROUNDS))
    data = problem.load()
    on_cpu, on_gpu = (
        fit_gpugbm(problem.workload, data.on(device), replace(options, device=device)).fingerprint
        for device in ("cpu", "cuda")
    )
    problems = [] if on_gpu == on_cpu else [f"the fingerprint is {on_gpu}, and the CPU's {on_cpu}"]
    return passed_unless(f"the CPU's model on {problem.workload.n_rows:,} rows", problems)


def _explain_no_xgboost() -> str | None:
    if absence := explain_absence("xgboost"):
        return absence
    import xgboost

    return None if xgboost.build_info()["USE_CUDA"] else "the installed one is built without CUDA"
