"""Time per kernel, from a fit of its own that waits after each stage.

The waits and the lack of recordings cost a little per stage, so the sum exceeds an ordinary fit's.
"""

from collections import defaultdict
from collections.abc import Callable
from importlib import import_module
from time import perf_counter
from typing import Any
from unittest.mock import patch

from bench.clock import timed


def seconds_per_stage(fit: Callable[[], object], device: str) -> dict[str, float]:
    """Run a local gpugbm fit, and add up the time of each stage of its trees."""
    owner = getattr(import_module(f"gpugbm_kernels.{device}"), f"{device.title()}Device")
    engines = import_module(f"gpugbm_kernels.{device}.engine")
    engine = getattr(engines, f"{device.title()}Engine")
    run, differentiate = engine.run, vars(owner)["compute_gradients"]
    seconds: dict[str, float] = defaultdict(float)

    def run_alone(self: Any, stage: Any, *arguments: Any) -> None:
        self.wait()
        start = perf_counter()
        run(self, stage, *arguments)
        self.wait()
        seconds[stage.name.lower()] += perf_counter() - start

    def differentiate_alone(self: Any, *arguments: Any) -> None:
        bound = differentiate.__get__(self)
        seconds["gradients"] += timed(lambda: bound(*arguments), device)[1]

    with (
        patch.object(engine, "run", run_alone),
        patch.object(engine, "replay", lambda _, queue_work: queue_work()),
        patch.object(owner, "compute_gradients", differentiate_alone),
    ):
        fit()
    return dict(seconds)
