"""Runs studies by name, prints their tables, and keeps their records in one JSON file."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from pkgutil import resolve_name

from bench import libraries, machine, processes, tables
from bench.options import Options
from bench.trial import Record


@dataclass(frozen=True)
class Study:
    purpose: str
    function: str  # "module:name", so that only the studies that need Dask import it
    show: Callable[[Record], str]  # the text for one record
    conclude: Callable[[Sequence[Record]], str] = lambda _: ""  # the text after the last
    has_dask_peers: bool = False  # It runs XGBoost or LightGBM on a Dask cluster.


STUDIES = {
    "compare": Study(
        "fit, predict, memory and loss beside the peers",
        "compare:compare",
        tables.comparison,
        tables.speedups,
    ),
    "frames": Study(
        "CPU time on small real frames with categories, on one thread",
        "real_frames:time_frames",
        tables.frame,
        tables.frame_speedups,
    ),
    "cv": Study(
        "five-fold cross-validation beside the peers', and beside one fit",
        "validation:time_cross_validation",
        tables.cross_validation,
    ),
    "limits": Study(
        "over 2^31 cells, and 100,000 sparse columns",
        "compare:compare_at_limits",
        tables.comparison,
    ),
    "rows": Study(
        "time and memory at up to ten times the rows",
        "compare:scale_rows",
        tables.comparison,
        tables.growth,
    ),
    "curve": Study("test loss against time", "curves:trace_losses", tables.curve),
    "dataset": Study(
        "the first round from raw data, and from a Dataset",
        "first_tree:time_first_trees",
        tables.first_tree,
    ),
    "compile": Study(
        "the first fit with an empty cache, and in a later process",
        "startup:time_compiling",
        tables.startup,
    ),
    "dask": Study(
        "a local fit against one worker and several, on the same threads",
        "cluster.layouts:time_overhead",
        tables.comparison,
        has_dask_peers=True,
    ),
    "drift": Study(
        "how far predictions move with the number of workers",
        "cluster.layouts:measure_drift",
        tables.drift,
        has_dask_peers=True,
    ),
    "kill": Study(
        "one of three workers killed halfway", "cluster.recovery:kill_a_worker", tables.recovery
    ),
    "elastic": Study(
        "one worker, then four, of which one is killed and one retired",
        "cluster.elastic:follow_the_cluster",
        tables.elastic,
    ),
    "stream": Study(
        "3.8 GB of lazy data on two workers of 1.5 GB",
        "cluster.streaming:exceed_memory",
        tables.streaming,
    ),
    "shapes": Study("a sweep of the GPU's launch shapes", "sweep:sweep_shapes", tables.shapes),
}
_COMPARE_ON_CLUSTER = replace(
    STUDIES["compare"], function="cluster.layouts:compare", has_dask_peers=True
)


class Run:
    """Runs studies on one machine. It saves after each record, in case the run is cut off."""

    def __init__(self, options: Options, path: Path) -> None:
        self.options, self.path = options, path
        on_own_gpu = options.device == "cuda" and not options.scheduler
        self.machine = machine.describe("cuda" if on_own_gpu else "cpu")
        self.studies: dict[str, Record] = {}
        versions = ", ".join(map(" ".join, self.machine["versions"].items()))
        print(f"{machine.summarise(self.machine)}\n{versions}\n", flush=True)

    def study(self, name: str, **changes: object) -> list[Record]:
        """Run one of `STUDIES`, with these changes to the run's options."""
        options = replace(self.options, **changes)  # type: ignore[arg-type]
        is_remote = name == "compare" and options.is_distributed
        study = _COMPARE_ON_CLUSTER if is_remote else STUDIES[name]
        records: list[Record] = []
        self.studies[name] = {"options": asdict(options), "records": records}
        for record in _start(study, options):
            records.append(record)
            self._save()
            print("\n".join([study.show(record), *tables.failures(record)]), end="\n\n", flush=True)
        if conclusion := study.conclude(records):
            print(conclusion, end="\n\n", flush=True)
        return records

    @property
    def failures(self) -> list[str]:
        records = (record for study in self.studies.values() for record in study["records"])
        return [line for record in records for line in tables.failures(record)]

    def _save(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        document = {"machine": self.machine, "studies": self.studies}
        self.path.write_text(json.dumps(document, indent=1) + "\n")


def _start(study: Study, options: Options) -> Iterator[Record]:
    """Start a study, and return its records as they come.

    The peers' Dask workers listen on every network interface. So a local cluster runs them only in
    a private network namespace, and leaves them out where there can be none.
    """
    function = resolve_name(f"bench.{study.function}")
    peers = [name for name in libraries.choose(options) if name != "gpugbm"]
    if not (study.has_dask_peers and peers) or options.scheduler:
        return function(options)
    if processes.can_have_private_network():
        return processes.run_in_subprocess(function, options, processes.PRIVATE_NETWORK)
    print(
        f"Leaving out {' and '.join(peers)}: their Dask workers listen on every interface, "
        "and `unshare -n` with `ip link set lo up` cannot give them a private network here.\n"
    )
    return function(replace(options, libraries=("gpugbm",)))
