"""Tries other values for the GPU's launch shapes, one shape at a time."""

from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from unittest.mock import patch

from bench import workloads
from bench.libraries import fit_gpugbm
from bench.options import Options
from bench.trial import Record, fit_in_turns

_FACTORS = 0.25, 0.5, 1, 2, 4
_MAX_VALUES = {"histogram_threads": 1024, "rows_per_lane": 12}
_DEFAULT_ROUNDS = 20


def sweep_shapes(options: Options) -> Iterator[Record]:
    """A shape that the GPU refuses, or that changes the model, is reported as a failure."""
    if options.device != "cuda":
        raise ValueError("launch shapes belong to a GPU: pass --device cuda")
    from gpugbm_kernels.cuda.launch_shapes import SHAPES

    for problem in workloads.choose(options):
        problem = problem.resized(n_rounds=options.rounds or _DEFAULT_ROUNDS)
        fit = partial(fit_gpugbm, problem.workload, problem.load().on("cuda"), options)
        fingerprint = fit().fingerprint
        for shape, usual in asdict(SHAPES).items():
            results = {}
            for value in _candidates(shape, usual):
                with patch.object(SHAPES, shape, value):
                    fit_in_turns({shape: fit}, "cuda", 1)  # a shape may need compiling
                    trial = fit_in_turns({shape: fit}, "cuda", options.repeats)[shape]
                result = trial.summarise(problem.workload)
                if result.get("fingerprint", fingerprint) != fingerprint:
                    result = {"error": "the model changed"}
                results[str(value)] = result
            yield problem.describe() | {"shape": shape, "usual": usual, "libraries": results}


def _candidates(shape: str, usual: int) -> list[int]:
    values = {max(1, round(usual * factor)) for factor in _FACTORS}
    return sorted(value for value in values if value <= _MAX_VALUES.get(shape, value))
