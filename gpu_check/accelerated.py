"""A fit under `cudf.pandas`, which must be installed before anything imports pandas."""

from collections.abc import Iterator

import numpy as np

from gpu_check.findings import Finding, passed_unless


def check_cudf_pandas(quick: bool) -> Iterator[Finding]:
    import cudf.pandas

    cudf.pandas.install()
    import pandas as pd

    from gpu_check.comparison import FRAME_PARAMS, compare_models
    from gpugbm import GBMRegressor

    rng = np.random.default_rng(0)
    size, town = rng.normal(size=1000), rng.choice(["Bern", "Oslo", "Rome"], 1000)
    X = pd.DataFrame({"size": size, "town": town.tolist(), "day": np.arange(1000) % 7})
    y = size + (town == "Oslo")
    model = GBMRegressor(**FRAME_PARAMS, device="cuda").fit(X, y)
    X_host = X.as_cpu_object()
    expected = GBMRegressor(**FRAME_PARAMS, device="cpu").fit(X_host, y)
    yield passed_unless(
        "a frame gives the CPU's results", compare_models(model, expected, X, X_host)
    )
