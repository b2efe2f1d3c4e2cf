"""Results as text."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from bench.trial import Record
from bench.workloads import HEADLINE

# Heading, key, factor and format.
_COLUMNS = (
    ("fit s", "fit_seconds", 1, ".3f"),
    ("tree ms", "tree_seconds", 1e3, ".2f"),
    ("predict ms", "predict_seconds", 1e3, ".1f"),
    ("row us", "row_seconds", 1e6, ".0f"),
    ("host MB", "host_bytes", 1e-6, ".0f"),
    ("GPU MB", "device_bytes", 1e-6, ".0f"),
    ("loss", "loss", 1, ".5g"),
)


def align(rows: Iterable[Sequence[str]]) -> str:
    """The first column to the left, and the others to the right."""
    rows = list(rows)
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([f"  {name:<{first}}", *map(str.rjust, cells, others)]).rstrip()
        for name, *cells in rows
    )


def finished(record: Record) -> dict[str, Record]:
    return {name: result for name, result in record["libraries"].items() if "error" not in result}


def lead(record: Record, key: str = "fit_seconds", peer: str | None = None) -> float | None:
    """A peer's figure over gpugbm's; by default the best peer's."""
    values = {name: result.get(key) for name, result in finished(record).items()}
    ours = values.pop("gpugbm", None)
    theirs = [value for name, value in values.items() if value and peer in (None, name)]
    return min(theirs) / ours if ours and theirs else None


def title(record: Record) -> str:
    leaves = record["max_leaves"]
    shape = f"{leaves} leaves" if leaves else f"depth {record['max_depth']}"
    size = f"{record['n_rows']:,} x {record['n_features']:,}"
    return f"{record['name']}: {size} ({record['origin']}), {shape}, {record['n_trees']} trees"


def comparison(record: Record) -> str:
    results = finished(record)
    columns = [c for c in _COLUMNS if any(r.get(c[1]) is not None for r in results.values())]
    rows = [["", *(heading for heading, *_ in columns)]]
    for name, result in results.items():
        rows.append([name, *(_cell(result.get(key), *form) for _, key, *form in columns)])
    if lead(record):
        rows.append(["best peer / ours", *(_ratio(record, key) for _, key, *_ in columns)])
    lines = [title(record), align(rows)]
    if "gpugbm" in results:
        lines += _details(results["gpugbm"], record)
    return "\n".join([*lines, *failures(record)])


def failures(record: Record) -> list[str]:
    results = record.get("libraries", {}).items()
    return [f"  {name} FAILED: {result['error']}" for name, result in results if "error" in result]


def _cell(value: float | None, factor: float, form: str) -> str:
    return "-" if value is None else format(value * factor, form)


def _ratio(record: Record, key: str) -> str:
    return _cell(lead(record, key), 1, ".3f" if key == "loss" else ".2f")


def _details(ours: Record, record: Record) -> list[str]:
    phases = ", ".join(f"{name} {spent:.3f}" for name, spent in ours["phase_seconds"].items())
    lines = [f"  phases, s: {phases}"]
    if kernels := ours.get("kernel_seconds"):
        per_tree = {name: 1e3 * spent / record["n_trees"] for name, spent in kernels.items()}
        ranked = sorted(per_tree, key=per_tree.__getitem__, reverse=True)
        lines.append("  kernels, ms a tree: " + ", ".join(f"{k} {per_tree[k]:.2f}" for k in ranked))
    if peak := ours.get("device_bytes") or ours.get("host_bytes"):
        per_row, entries = peak / record["n_rows"], record["row_entries"]
        per_cell = f"{per_row / (entries or record['n_features']):.2f}"
        unit = "stored entry" if entries else "cell"
        lines.append(f"  peak beyond the input: {per_cell} bytes a {unit}, or {per_row:.0f} a row")
    return [
        *lines,
        f"  fingerprint {ours['fingerprint'][:16]}, {len(ours['all_fit_seconds'])} fits",
    ]


def mean_lead(records: Sequence[Record], key: str, peer: str | None = None) -> Record:
    """The geometric mean over the headline workloads that were run, and their names."""
    leads = {r["name"]: lead(r, key, peer) for r in records if r["name"] in HEADLINE}
    known = {name: value for name, value in leads.items() if value}
    return {"lead": geometric_mean(known.values()) if known else None, "over": list(known)}


def summary(records: Sequence[Record]) -> str:
    columns = {
        "fit / best peer": ("fit_seconds", None),
        "fit / XGBoost": ("fit_seconds", "xgboost"),
        "predict / XGBoost": ("predict_seconds", "xgboost"),
        "row / XGBoost": ("row_seconds", "xgboost"),
    }
    over = mean_lead(records, "fit_seconds")["over"]
    if not over:
        return ""
    rows = [["times faster", *columns]]
    rows += [
        [r["name"], *(_cell(lead(r, *c), 1, ".2f") for c in columns.values())] for r in records
    ]
    means = (mean_lead(records, *column)["lead"] for column in columns.values())
    rows.append(["geometric mean", *(_cell(mean, 1, ".2f") for mean in means)])
    return f"{align(rows)}\n  The mean is over {', '.join(over)}."
