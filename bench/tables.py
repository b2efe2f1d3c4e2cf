"""Results as text."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter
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
    ("x local", "over_local", 1, ".2f"),
    ("x local beside idle Dask", "over_beside_idle", 1, ".2f"),
)


def align(rows: Iterable[Sequence[str]]) -> str:
    """Lay out rows as a table, with the first column aligned left and the others right."""
    rows = list(rows)
    first, *others = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([f"  {name:<{first}}", *map(str.rjust, cells, others)]).rstrip()
        for name, *cells in rows
    )


def finished(record: Record) -> dict[str, Record]:
    """The record's results by library, without those that failed."""
    return {name: result for name, result in record["libraries"].items() if "error" not in result}


def speedup(record: Record, key: str = "fit_seconds", peer: str | None = None) -> float | None:
    """A peer's figure divided by gpugbm's, or None if one is missing. By default, the best peer."""
    values = {name: result.get(key) for name, result in finished(record).items()}
    ours = values.pop("gpugbm", None)
    theirs = [value for name, value in values.items() if value and peer in (None, name)]
    return min(theirs) / ours if ours and theirs else None


def title(record: Record) -> str:
    leaves = record["max_leaves"]
    shape = f"{leaves} leaves" if leaves else f"depth {record['max_depth']}"
    size = f"{record['n_rows']:,} x {record['n_features']:,}"
    text = f"{record['name']}: {size} ({record['origin']}), {shape}, {record['n_trees']} trees"
    return f"{text}; {layout(record)}" if "threads" in record else text


def layout(record: Record) -> str:
    workers, threads = record["workers"], record["threads"]
    if not workers:
        return f"local, {_count(threads, 'thread')}"
    return f"{_count(workers, 'worker')} of {_count(threads // workers, 'thread')}"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def comparison(record: Record) -> str:
    results = finished(record)
    columns = [c for c in _COLUMNS if any(r.get(c[1]) is not None for r in results.values())]
    rows = [["", *(heading for heading, *_ in columns)]]
    for name, result in results.items():
        rows.append([name, *(_cell(result.get(key), unit, form) for _, key, unit, form in columns)])
    if speedup(record):
        rows.append(["best peer / ours", *(_ratio(record, key) for _, key, *_ in columns)])
    lines = [title(record), align(rows)]
    if "gpugbm" in results:
        lines += _details(results["gpugbm"], record)
    return "\n".join(lines)


def failures(record: Record) -> list[str]:
    results = record.get("libraries", {}).items()
    lines = [f"  {name} FAILED: {result['error']}" for name, result in results if "error" in result]
    if not record.get("same_model", True):
        lines.append("  FAILED: the fit on the cluster gave another model")
    return lines


def _cell(value: float | None, factor: float, form: str) -> str:
    return "-" if value is None else format(value * factor, form)


def _ratio(record: Record, key: str) -> str:
    if key.startswith("over_"):
        return ""
    return _cell(speedup(record, key), 1, ".3f" if key == "loss" else ".2f")


def _details(ours: Record, record: Record) -> list[str]:
    phases = ", ".join(f"{name} {spent:.3f}" for name, spent in ours["phase_seconds"].items())
    lines = [f"  phases, s: {phases}"]
    if kernels := ours.get("kernel_seconds"):
        per_tree = {name: 1e3 * spent / record["n_trees"] for name, spent in kernels.items()}
        ranked = sorted(per_tree, key=per_tree.__getitem__, reverse=True)
        lines.append("  kernels, ms a tree: " + ", ".join(f"{k} {per_tree[k]:.2f}" for k in ranked))
    if "transport" in ours:
        lines.append(
            f"  {ours['transport']} transport, a tree: {ours['tree_collectives']:.1f} collectives, "
            f"{ours['tree_bytes'] / 1e6:.2f} MB (the cuts' included)"
        )
    if peak := ours.get("device_bytes") or ours.get("host_bytes"):
        per_row, entries = peak / record["n_rows"], record["row_entries"]
        per_cell = f"{per_row / (entries or record['n_features']):.2f}"
        unit = "stored entry" if entries else "cell"
        lines.append(f"  peak beyond the input: {per_cell} bytes a {unit}, or {per_row:.0f} a row")
    return [
        *lines,
        f"  fingerprint {ours['fingerprint'][:16]}, {_count(len(ours['all_fit_seconds']), 'fit')}",
    ]


def mean_speedup(records: Sequence[Record], key: str, peer: str | None = None) -> Record:
    """The speedups' geometric mean over the headline workloads that were run, and their names."""
    speedups = {r["name"]: speedup(r, key, peer) for r in records if r["name"] in HEADLINE}
    known = {name: value for name, value in speedups.items() if value}
    return {"lead": geometric_mean(known.values()) if known else None, "over": list(known)}


def speedups(records: Sequence[Record]) -> str:
    columns = {
        "fit / best peer": ("fit_seconds", None),
        "fit / XGBoost": ("fit_seconds", "xgboost"),
        "predict / XGBoost": ("predict_seconds", "xgboost"),
        "row / XGBoost": ("row_seconds", "xgboost"),
    }
    over = mean_speedup(records, "fit_seconds")["over"]
    if not over:
        return ""
    rows = [["times faster", *columns]]
    rows += [
        [r["name"], *(_cell(speedup(r, *c), 1, ".2f") for c in columns.values())] for r in records
    ]
    means = (mean_speedup(records, *column)["lead"] for column in columns.values())
    rows.append(["geometric mean", *(_cell(mean, 1, ".2f") for mean in means)])
    return f"{align(rows)}\n  The mean is over {', '.join(over)}."


def frame(record: Record) -> str:
    size = f"{record['n_rows']:,} x {record['n_features']}, {record['n_categorical']} categorical"
    times = (f"{name} {result['fit_seconds']:.3f}" for name, result in finished(record).items())
    return f"{record['name']}: {size}, {record['growth']}\n  CPU seconds: {', '.join(times)}"


def frame_speedups(records: Sequence[Record]) -> str:
    """Summarise the speedups over all tables, for each peer and each shape of tree."""
    speedups: dict[str, list[float]] = {}
    for record in records:
        for peer in finished(record):
            if ratio := speedup(record, peer=peer):
                speedups.setdefault(f"{peer}, {record['growth']}", []).append(ratio)
    rows = [
        [name, *(f"{summary(ratios):.2f}" for summary in (geometric_mean, min, max))]
        for name, ratios in sorted(speedups.items())
    ]
    return align([["times faster than", "geometric mean", "least", "most"], *rows]) if rows else ""


def cross_validation(record: Record) -> str:
    results = finished(record) | {"one fit of gpugbm": record["one_fit"]}
    columns = [c for c in _COLUMNS if c[1] in ("fit_seconds", "host_bytes", "loss")]
    rows = [["", "seconds", *(heading for heading, *_ in columns[1:])]]
    for name, result in results.items():
        rows.append([name, *(_cell(result.get(key), unit, form) for _, key, unit, form in columns)])
    if speedup(record):
        rows.append(["best peer / ours", *(_ratio(record, key) for _, key, *_ in columns)])
    lines = [f"{title(record)} in each of {record['n_folds']} folds", align(rows)]
    ours, one_fit, held = results.get("gpugbm", {}), record["one_fit"], record["input_bytes"]
    if ratio := _quotient(ours, one_fit, "host_bytes"):
        with_input = (ours["host_bytes"] + held) / (one_fit["host_bytes"] + held)
        lines.append(f"  memory over one fit's: {with_input:.2f}, or {ratio:.2f} without the input")
    return "\n".join(lines)


def growth(records: Sequence[Record]) -> str:
    """How much time and memory grow from each workload's smallest size to its largest."""
    rows = [["growth", "rows", "time", "memory"]]
    for _, group in groupby(records, itemgetter("name")):
        first, *_, last = group
        for name, before in finished(first).items():
            after = finished(last).get(name, {})
            peak = "device_bytes" if "device_bytes" in before else "host_bytes"
            factors = [_quotient(last, first, "n_rows")]
            factors += [_quotient(after, before, key) for key in ("fit_seconds", peak)]
            rows.append([f"{first['name']}, {name}", *(_cell(f, 1, ".1f") for f in factors)])
    return align(rows)


def _quotient(above: Record, below: Record, key: str) -> float | None:
    return above[key] / below[key] if above.get(key) and below.get(key) else None


def curve(record: Record) -> str:
    rows = [["", "first round, s", "last round, s", "loss"]]
    for name, result in finished(record).items():
        seconds = result["seconds"]
        rows.append(
            [name, f"{seconds[0]:.2f}", f"{seconds[-1]:.2f}", f"{result['losses'][-1]:.5g}"]
        )
    return f"{title(record)}\n{align(rows)}"


def startup(record: Record) -> str:
    steps = "import", "first_fit", "second_fit", "first_predict"
    times = (f"{step.replace('_', ' ')} {record[f'{step}_seconds']:.2f} s" for step in steps)
    return f"{record['process']}: {', '.join(times)}"


def first_tree(record: Record) -> str:
    raw, binned = record["raw_seconds"], record["dataset_seconds"]
    return (
        f"{title(record)}\nfirst round: {raw:.2f} s from raw data, {binned:.3f} s from a Dataset "
        f"({binned / raw:.1%}; growing it took {record['tree_seconds']:.3f} s), which was made in "
        f"{record['binning_seconds']:.2f} s; same model: {record['same_model']}"
    )


def drift(record: Record) -> str:
    """A table of how far each library's predictions are from those of its own local fit."""
    keys = {"loss": ".5g", "mean_move": ".2g", "largest_move": ".2g"}
    rows = [["", *(key.replace("_", " ") for key in keys)]]
    for name, result in finished(record).items():
        rows.append([name, *(_cell(result.get(key), 1, form) for key, form in keys.items())])
    return f"{title(record)}\n{align(rows)}"


def recovery(record: Record) -> str:
    rows = [
        ["undisturbed", "fit s", "x plain"],
        *_relative_times(record, "plain", "fit_seconds", 1),
    ]
    outcome = "the same model" if record["same_model"] else "another model"
    return (
        f"{title(record)}; {record['workers']} workers\n{align(rows)}\n"
        f"  killed after round {record['killed_after_round']}: {outcome} "
        f"in {record['killed_round_seconds'][-1]:.2f} s, "
        f"against {record['calm_round_seconds'][-1]:.2f} s\n"
        f"  stalled {record['stall_seconds']:.2f} s: "
        f"{record['recompute_seconds']:.2f} recomputing, "
        f"{record['rebin_seconds']:.2f} rebinning, {record['beyond_seconds']:.2f} beyond these"
    )


def elastic(record: Record) -> str:
    rows = [[change(one), str(one["round"]), f"{one['seconds']:.2f}"] for one in record["stalls"]]
    outcome = "the local model" if record["same_model"] else "another model"
    times = record["round_seconds"]
    return (
        f"{record['name']}: {record['n_rows']:,} x {record['n_features']:,}\n"
        f"{align([['event', 'round', 'stall s'], *rows])}\n"
        f"  {outcome}, {len(times)} rounds in {times[-1]:.1f} s"
    )


def change(stall: Record) -> str:
    """What the cluster did before a stall, such as "3 x join"."""
    counts = Counter[str](stall["kinds"]).items()
    return ", ".join(kind if count == 1 else f"{count} x {kind}" for kind, count in counts)


def streaming(record: Record) -> str:
    by_worker = enumerate(zip(record["peak_bytes"], record["scratch_bytes"], strict=True))
    rows = [[str(at), *(f"{size / 1e6:,.0f}" for size in sizes)] for at, sizes in by_worker]
    outcome = "the local model" if record["same_model"] else "another model"
    return (
        f"{record['raw_bytes'] / 1e6:,.0f} MB in {record['partitions']} partitions; workers of "
        f"{record['memory_limit'] / 1e6:,.0f} MB and {record['threads']} thread(s)\n"
        f"{align([['worker', 'peak MB', 'scratch MB'], *rows])}\n"
        f"  {outcome} in {record['fit_seconds']:.1f} s"
    )


def shapes(record: Record) -> str:
    usual = str(record["usual"])
    times = _relative_times(record, usual, "tree_seconds", 1e3)
    return f"{title(record)}\n{align([[record['shape'], 'tree ms', f'x at {usual}'], *times])}"


def _relative_times(record: Record, base: str, key: str, factor: float) -> list[list[str]]:
    results = finished(record)
    return [
        [
            name,
            _cell(result[key], factor, ".3f"),
            _cell(_quotient(result, results.get(base, {}), key), 1, ".3f"),
        ]
        for name, result in results.items()
    ]
