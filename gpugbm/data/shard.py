"""One rank's rows, checked, under the schema and classes that all ranks agree on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.part import Part
from gpugbm.data.schema import Schema
from gpugbm.data.tables import Table, read_table
from gpugbm.params import Params
from gpugbm_kernels.device import Array, to_host


@dataclass(frozen=True, eq=False)
class Shard:
    """Only rows of nonzero weight, parts in the order given. Arrays lie on either device."""

    schema: Schema
    classes: np.ndarray | None
    tables: tuple[Table, ...]
    n_rows: int
    n_global_rows: int
    first_rows: tuple[int, ...]  # each table's first global row number
    target: Array  # float64 [n_targets, n_rows]; class codes for a classifier
    weight: Array | None  # float64 [n_rows], class weights applied
    base_margin: Array | None  # float64 [n_outputs, n_rows]
    qid: Array | None  # int64 [n_rows]


def load_shards(
    params: Params,
    parts: Sequence[Part],
    eval_parts: Sequence[Sequence[Part]],
    collective: Collective,
    *,
    eval_names: Sequence[str],
    schema: Schema | None = None,
    classes: Sequence[object] | None = None,
) -> tuple[Shard, list[Shard]]:
    """This rank's training shard, and its shard of each eval set."""
    shard = _load(params, parts, collective, schema, classes)
    return shard, [
        _load(params, one, collective, shard.schema, shard.classes) for one in eval_parts
    ]


def _load(params, parts, collective, schema, classes):  # type: ignore[no-untyped-def]
    def present(part, values):  # type: ignore[no-untyped-def]
        values = to_host(values)
        return values if part.sample_weight is None else values[to_host(part.sample_weight) > 0]

    def joined(name, width):  # type: ignore[no-untyped-def]
        blocks = [present(part, getattr(part, name)).reshape(-1, width) for part in parts]
        return np.ascontiguousarray(np.concatenate(blocks or [np.empty((0, width))]).T)

    classify = params.task == "classification"
    mine = [
        (part.index or 0, collective.rank, place, len(y), part, np.unique(y) if classify else None)
        for place, part in enumerate(parts)
        for y in [present(part, part.y)]
    ]
    widths = [
        {k: int(np.prod(np.shape(v)[1:])) for k, v in vars(part).items() if v is not None}
        for part in parts
    ]
    gathered = collective.allgather(([(*m[:4], m[5]) for m in mine], widths))
    seen = sorted(entry for entries, _ in gathered for entry in entries)
    width = next(w for _, ws in gathered for w in ws)
    schema = schema or Schema.numeric(width["X"])
    target = joined("y", width["y"])
    if classify:
        found = np.concatenate([entry[4] for entry in seen])
        classes = np.unique(found) if classes is None else np.asarray(classes)
        target = np.searchsorted(classes, target)
    ends = np.cumsum([0] + [entry[3] for entry in seen]).tolist()
    first = {entry[1:3]: start for entry, start in zip(seen, ends, strict=False)}
    return Shard(
        schema,
        classes,
        tuple(read_table(present(part, part.X), schema) for part in parts),
        target.shape[1],
        ends[-1],
        tuple(first[collective.rank, place] for place in range(len(parts))),
        target.astype(float),
        joined("sample_weight", 1)[0].astype(float) if "sample_weight" in width else None,
        joined("base_margin", width["base_margin"]).astype(float)
        if "base_margin" in width
        else None,
        joined("qid", 1)[0].astype(np.int64) if "qid" in width else None,
    )
