"""What a run of the benchmark may vary."""

from dataclasses import dataclass, field
from typing import Any

import joblib

QUICK: dict[str, Any] = {"scale": 0.005, "rounds": 4, "repeats": 1}


@dataclass(frozen=True, kw_only=True)
class Options:
    """`python -m bench --help` explains each one. None leaves the choice to the study."""

    device: str = "cpu"
    workloads: tuple[str, ...] | None = None
    libraries: tuple[str, ...] | None = None
    repeats: int = 3
    budget: float | None = None
    threads: int = field(default_factory=joblib.cpu_count)
    scale: float = 1.0
    rounds: int | None = None
    seed: int = 0
    kernels: bool = True
    workers: int | None = None
    scheduler: str | None = None
    parquet: str | None = None
    target: str | None = None

    @property
    def is_distributed(self) -> bool:
        return bool(self.workers or self.scheduler)
