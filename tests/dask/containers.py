"""Puts a plain array into a container drawn at random, in memory or on Dask."""

from dataclasses import dataclass
from itertools import pairwise

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from tests import standins


def to_pandas(values):
    if values.ndim == 1:
        return pd.Series(values, name="values").infer_objects()
    return pd.DataFrame(values).add_prefix("column ").infer_objects()


def to_arrow(values):
    if values.ndim == 2:
        return pa.Table.from_pandas(to_pandas(values))
    whole = pa.array(to_pandas(values))
    return pa.chunked_array([whole[:7], whole[7:7], whole[7:]])


def to_masked(values):
    """Masks the NaNs, and puts a wrong number under the mask to catch code that ignores it."""
    if values.dtype.kind != "f":
        return np.ma.array(values)
    return np.ma.array(np.nan_to_num(values, nan=99), mask=np.isnan(values))


def to_cupy(values):
    import cupy

    return cupy.asarray(values)


def to_cudf(frame):
    cudf, _ = standins.import_rapids()
    return cudf.from_pandas(frame)


ARRAYS = {"numpy": np.asarray, "fortran": np.asfortranarray, "masked": to_masked, "cupy": to_cupy}
FRAMES = {  # each converts a pandas frame or series
    "pandas": lambda frame: frame,
    "nullable": lambda frame: frame.convert_dtypes(),
    "arrow-backed": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "cudf": to_cudf,
}
ONLY_IN_MEMORY = {
    "list": np.ndarray.tolist,
    "arrow": to_arrow,
    "polars": lambda values: pl.from_arrow(to_arrow(values)),
}
ON_GPU = ("cupy", "cudf")


@dataclass
class Held:
    """An argument, the words that describe it, and the index that it would have once gathered."""

    given: object
    description: str
    index: pd.Index | None = None


class Containers:
    """Draws containers. `lazy_share` is the chance that one is a Dask collection."""

    def __init__(self, rng, *, lazy_share, with_gpu):
        self.rng, self.lazy_share = rng, lazy_share
        kinds = [*ARRAYS, *FRAMES, *ONLY_IN_MEMORY]
        self.kinds = [kind for kind in kinds if kind not in ON_GPU] + list(ON_GPU) * 4 * with_gpu

    def hold(self, values):
        is_lazy = self.rng.random() < self.lazy_share
        unfit = {*(ONLY_IN_MEMORY if is_lazy else ()), *(["cupy"] * (values.dtype == object))}
        kind = str(self.rng.choice([kind for kind in self.kinds if kind not in unfit]))
        if kind in FRAMES:
            held = self._lazy_frame(kind, values) if is_lazy else self._frame(kind, values)
        elif is_lazy:
            held = self._lazy_array(kind, values)
        else:
            held = Held((ARRAYS | ONLY_IN_MEMORY)[kind](values), kind)
        if is_lazy and self.rng.random() < 0.25:
            return Held(held.given.persist(), f"persisted {held.description}", held.index)
        return held

    def _draw_bounds(self, n_rows):
        """The bounds of one chunk or several, of which some may be empty."""
        cuts = self.rng.integers(0, n_rows + 1, self.rng.choice([0, 1, 2, 4]))
        if self.rng.random() < 0.3:
            cuts = np.append(cuts, self.rng.choice([0, n_rows, *cuts]))
        return list(pairwise([0, *sorted(cuts.tolist()), n_rows]))

    def _labelled(self, values):
        """The values in pandas under a random kind of index, and the words for that kind."""
        frame, n_rows = to_pandas(values), len(values)
        indexes = {
            "range": frame.index,
            "offset": frame.index + 1,
            "text": pd.Index([f"row {row:03}" for row in range(n_rows)]),
            "shuffled": pd.Index(self.rng.permutation(n_rows)),
        }
        name = str(self.rng.choice(list(indexes), p=[0.6, 0.17, 0.17, 0.06]))
        return frame.set_axis(indexes[name]), f"{name} index"

    def _frame(self, kind, values):
        frame, labels = self._labelled(values)
        return Held(FRAMES[kind](frame), f"{kind}, {labels}", frame.index)

    def _lazy_frame(self, kind, values):
        frame, labels = self._labelled(values)
        bounds = self._draw_bounds(len(values))
        if self.rng.random() < 0.3:
            labels = "each counted from 0"
            frame.index = np.concatenate([np.arange(stop - start) for start, stop in bounds])
        if self.rng.random() < 0.3:
            lazy, cut = dd.from_pandas(FRAMES[kind](frame), len(bounds), sort=False), len(bounds)
        else:
            whole, cut = FRAMES[kind](pd.DataFrame(frame)), bounds
            blocks = [dask.delayed(whole.iloc[a:b], traverse=False) for a, b in bounds]
            lazy = dd.from_delayed(blocks, meta=whole.iloc[:0])
            lazy = lazy if values.ndim == 2 else lazy[frame.name]
        return Held(lazy, f"Dask {kind} in {cut}, {labels}", frame.index)

    def _lazy_array(self, kind, values):
        whole, bounds = ARRAYS[kind](values), self._draw_bounds(len(values))
        if self.rng.random() < 0.3:
            shape = (np.nan, *values.shape[1:])
            blocks = [dask.delayed(whole[start:stop], traverse=False) for start, stop in bounds]
            arrays = [da.from_delayed(block, shape, meta=whole[:0]) for block in blocks]
            return Held(da.concatenate(arrays), f"Dask {kind} in {bounds}, lengths unknown")
        chunks = [tuple(stop - start for start, stop in bounds)]
        chunks += [int(self.rng.integers(1, width + 1)) for width in values.shape[1:]]
        lazy = da.from_array(whole, tuple(chunks), asarray=False, name=False)
        return Held(lazy, f"Dask {kind} in {chunks}")
