"""Time per kernel, from a fit of its own that waits after each stage.

Each stage is recorded alone, so that on a GPU its time holds one graph launch and not Python's.
The waits cost a little per stage, so the sum exceeds an ordinary fit's.
"""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from time import perf_counter
from typing import Any
from unittest.mock import patch

from bench.clock import timed
from gpugbm.training.recording import RankRecorder


def seconds_per_stage(fit: Callable[[], object], device: str) -> dict[str, float]:
    """Run a local gpugbm fit, and add up the time of each stage of its trees."""
    owner = getattr(import_module(f"gpugbm_kernels.{device}"), f"{device.title()}Device")
    engines = import_module(f"gpugbm_kernels.{device}.engine")
    engine = getattr(engines, f"{device.title()}Engine")
    run, replay = engine.run, engine.replay
    recordable = cache(partial)  # an engine knows a recording by its function
    seconds: dict[str, float] = defaultdict(float)

    def run_alone(self: Any, stage: Any, *arguments: Any) -> None:
        self.wait()
        start = perf_counter()
        replay(self, recordable(run, self, stage, *arguments))
        self.wait()
        seconds[stage.name.lower()] += perf_counter() - start

    def timing_gradients(name: str) -> Any:
        method = vars(owner)[name]

        def compute_alone(self: Any, *arguments: Any) -> None:
            seconds["gradients"] += timed(lambda: method.__get__(self)(*arguments), device)[1]

        return patch.object(owner, name, compute_alone)

    with (
        patch.object(engine, "run", run_alone),
        patch.object(RankRecorder, "replay", lambda _, work, *arguments: work(*arguments)),
        timing_gradients("compute_gradients"),
        timing_gradients("compute_softmax_gradients"),
    ):
        fit()
    return dict(seconds)
