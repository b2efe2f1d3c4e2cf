"""How soon a fit has its first round: from the raw data, and from a `gpugbm.Dataset`."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from statistics import median

import gpugbm
from bench import settings, workloads
from bench.clock import timed
from bench.options import Options
from bench.trial import Record
from bench.workloads import Data, Workload


def time_first_trees(options: Options) -> Iterator[Record]:
    """Locally, or on the cluster that the options ask for."""
    cluster = import_module("bench.cluster.connect") if options.is_distributed else None
    with cluster.connect(options, options.workers) if cluster else nullcontext() as client:
        for problem in workloads.choose(options):
            for sized in (problem.miniature(), problem):  # The first compiles, and is discarded.
                if cluster:
                    data = cluster.persist(client, sized, options.device)
                else:
                    data = sized.load().on(options.device)
                record = _measure(sized.workload, data, options)
            yield problem.describe() | {"workers": options.workers} | record


def _measure(workload: Workload, data: Data, options: Options) -> Record:
    """Each repeat makes a new Dataset, so every fit that is timed is the first on its own."""
    name = "GBMClassifier" if workload.n_classes else "GBMRegressor"
    params = settings.for_gpugbm(workload, options.device, options.threads) | {"n_estimators": 1}
    clock = options.device
    if options.is_distributed:
        name, params, clock = f"Dask{name}", params | {"n_jobs": None}, "cpu"
    raw, binned = (getattr(gpugbm, name)(**params) for _ in range(2))
    binning = {"max_bin": raw.max_bin, "categorical_features": raw.categorical_features}
    repeats = []
    for _ in range(options.repeats):
        _, from_raw = timed(partial(raw.fit, data.X, data.y), clock)
        dataset, making = timed(partial(gpugbm.Dataset, data.X, data.y, **binning), clock)
        with dataset:
            _, from_bins = timed(partial(binned.fit, dataset), clock)
        repeats.append((from_raw, making, from_bins, binned.report_.seconds["trees"]))
    keys = "raw_seconds", "binning_seconds", "dataset_seconds", "tree_seconds"
    medians = map(median, zip(*repeats, strict=True))
    same_model = raw.booster_.fingerprint == binned.booster_.fingerprint
    return dict(zip(keys, medians, strict=True)) | {"same_model": same_model}
