"""Fits on one GPU, in this process."""

from collections.abc import Iterator
from typing import Any

import cupy

import gpugbm
from gpu_check.comparison import FRAME_PARAMS, choose_features, compare_features, compare_models
from gpu_check.findings import Finding, passed_unless
from tests.gpu_frames import every_kind


def check_arrays(quick: bool) -> Iterator[Finding]:
    def fit(kind: str, params: dict[str, Any], data: dict[str, Any]) -> Any:
        on_gpu = {field: cupy.asarray(rows) for field, rows in data.items()}
        return getattr(gpugbm, kind)(**params, device="cuda").fit(**on_gpu)

    names = choose_features(quick)
    claim = f"the CPU's model, predictions and SHAP values, for {len(names)} of gpugbm's features"
    yield passed_unless(claim, compare_features(names, fit))


def check_cudf(quick: bool) -> Iterator[Finding]:
    import cudf

    X_host, y_host = every_kind()
    X, y = cudf.from_pandas(X_host), cudf.from_pandas(y_host)
    model = gpugbm.GBMRegressor(**FRAME_PARAMS, device="cuda").fit(X, y)
    expected = gpugbm.GBMRegressor(**FRAME_PARAMS, device="cpu").fit(X_host, y_host)
    claim = "a frame with text, categories, nulls and times gives the CPU's results"
    yield passed_unless(claim, compare_models(model, expected, X, X_host))
