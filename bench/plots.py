"""One figure for each study's records."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import color_sequences, ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bench import tables
from bench.trial import Record

Records = Sequence[Record]

_NAMES = {"gpugbm": "gpugbm", "xgboost": "XGBoost", "lightgbm": "LightGBM", "onedal": "oneDAL"}
_COLOURS = {"gpugbm": "#0b6fb8", "xgboost": "#e08a1e", "lightgbm": "#8c8c8c", "onedal": "#5a9e6f"}
_MIN_SHARE = 0.02  # of a bar, below which a part joins "other"


def speed(records: Records, hardware: str) -> Figure:
    """Each bar is a whole fit, as a share of the workload's slowest, labelled with its seconds."""
    figure, (axes,) = _figure(hardware, height=1.3 + 0.68 * len(records))
    names = _libraries(records)
    thickness = 0.8 / len(names)
    for row, record in enumerate(records):
        seconds = {name: result["fit_seconds"] for name, result in tables.finished(record).items()}
        for name, spent in seconds.items():
            place = row + (names.index(name) - (len(names) - 1) / 2) * thickness
            bars = axes.barh(place, spent / max(seconds.values()), thickness, **_style(name))
            speedup = tables.speedup(record) if name == "gpugbm" else None
            label = f"{spent:.3g} s" + (
                f"  ({speedup:.1f}x the best peer's speed)" if speedup else ""
            )
            axes.bar_label(bars, [label], padding=3, fontsize=8, weight="bold" if speedup else None)
    labels = [f"{r['name']}\n{r['n_rows']:,} x {r['n_features']:,}" for r in records]
    axes.set_yticks(range(len(records)), labels)
    axes.set(xlim=(0, 1.12), xticks=[], ylim=(len(records) - 0.5, -0.5))
    axes.set_title("Time of a whole fit, binning included (shorter is better)", loc="left")
    axes.spines["bottom"].set_visible(False)
    _legend(figure, axes)
    return figure


def phases(records: Records, hardware: str) -> Figure:
    figure, both = _figure(hardware, 2, height=2.4 + 0.3 * len(records))
    ours = {r["name"]: r["libraries"]["gpugbm"] for r in records if "gpugbm" in tables.finished(r)}
    titles = {"phase_seconds": "gpugbm's fit by phase", "kernel_seconds": "Its trees by kernel"}
    for axes, (key, title) in zip(both, titles.items(), strict=True):
        _stack(axes, {name: result[key] for name, result in ours.items() if key in result})
        axes.set_title(title, loc="left")
    return figure


def _stack(axes: Axes, bars: dict[str, dict[str, float]]) -> None:
    parts = dict.fromkeys(part for bar in bars.values() for part in bar)
    totals = np.array([sum(bar.values()) for bar in bars.values()])
    shares = {part: [bar.get(part, 0) for bar in bars.values()] / totals for part in parts}
    shown = {part: share for part, share in shares.items() if share.max() >= _MIN_SHARE}
    if len(shown) < len(shares):
        shown["other"] = 1 - sum(shown.values())
    left, pairs = np.zeros(len(bars)), color_sequences["tab20"]
    axes.set_prop_cycle(color=[*pairs[::2], *pairs[1::2]])
    for part, share in shown.items():
        colour = "0.8" if part == "other" else None
        axes.barh(list(bars), share, left=left, label=part.replace("_", " "), color=colour)
        left += share
    axes.invert_yaxis()
    axes.set_xlim(0, 1)
    axes.xaxis.set_major_formatter(ticker.PercentFormatter(1))
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=3, frameon=False, fontsize=8)


def curve(record: Record, hardware: str) -> Figure:
    figure, (axes,) = _figure(hardware)
    for name, result in tables.finished(record).items():
        axes.plot(result["seconds"], result["losses"], marker=".", **_style(name))
    loss = "log loss" if record["n_classes"] else "RMSE"
    axes.set(xlabel="seconds since fit was called", ylabel=f"test {loss}", xlim=(0, None))
    axes.set_title(tables.title(record), loc="left")
    _legend(figure, axes)
    return figure


def rows(records: Records, hardware: str) -> Figure:
    figure, (time, memory) = _figure(hardware, 2)
    on_gpu = any("device_bytes" in result for result in records[0]["libraries"].values())
    _lines(time, records, "n_rows", "fit_seconds")
    _lines(memory, records, "n_rows", "device_bytes" if on_gpu else "host_bytes", 1e-6)
    time.set_title(f"Seconds to fit {records[0]['n_trees']} trees", loc="left")
    memory.set_title(f"Peak {'GPU' if on_gpu else 'host'} MB beyond the input", loc="left")
    for axes in time, memory:
        axes.set(xlabel="rows", xlim=(0, None), ylim=(0, None))
        axes.xaxis.set_major_formatter(ticker.EngFormatter(sep=""))
    _legend(figure, time)
    return figure


def workers(records: Records, hardware: str) -> Figure:
    figure, (axes,) = _figure(hardware)
    names = _libraries(records)
    width = 0.8 / len(names)
    for column, record in enumerate(records):
        for name, result in tables.finished(record).items():
            place = column + (names.index(name) - (len(names) - 1) / 2) * width
            bars = axes.bar(place, result["fit_seconds"], width, **_style(name))
            ratio = f"\n{result['over_local']:.2f}x local" if "over_local" in result else ""
            axes.bar_label(bars, [f"{result['fit_seconds']:.3g} s{ratio}"], padding=2, fontsize=8)
    axes.set_xticks(range(len(records)), [tables.layout(record) for record in records])
    axes.set_ylabel("seconds to fit")
    axes.margins(y=0.15)
    axes.set_title(tables.title(records[0]).partition(";")[0], loc="left")
    _legend(figure, axes)
    return figure


def drift(records: Records, hardware: str) -> Figure:
    figure, both = _figure(hardware, 2)
    for axes, kind in zip(both, ("mean", "largest"), strict=True):
        _lines(axes, records, "workers", f"{kind}_move")
        axes.set_yscale("symlog", linthresh=1e-8)  # so that exactly zero has a place
        counts = [record["workers"] for record in records if record["workers"]]
        axes.set(xlabel="workers", xticks=counts, ylim=(-5e-9, max(1, axes.get_ylim()[1])))
        axes.set_title(f"The {kind} move from the local fit's predictions", loc="left", size=10)
    _legend(figure, both[0])
    return figure


def recovery(record: Record, hardware: str) -> Figure:
    figure, (axes,) = _figure(hardware)
    fits = {"calm": ("undisturbed", "0.6"), "killed": ("one worker killed", _COLOURS["gpugbm"])}
    for key, (label, colour) in fits.items():
        times = [0, *record[f"{key}_round_seconds"]]
        axes.step(times, range(len(times)), where="post", label=label, color=colour)
    halfway = record["killed_after_round"]
    moment = record["killed_round_seconds"][halfway - 1]
    axes.plot(moment, halfway, "x", color="#c22", markersize=9, label="the kill")
    axes.set(xlabel="seconds since fit was called", ylabel="rounds done", xlim=(0, None))
    axes.yaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    outcome = "the same model" if record["same_model"] else "another model"
    stall = f"a stall of {record['stall_seconds']:.1f} s"
    axes.set_title(f"Losing one of {record['workers']} workers: {stall}, {outcome}", loc="left")
    _legend(figure, axes)
    return figure


def elastic(record: Record, hardware: str) -> Figure:
    figure, (axes,) = _figure(hardware)
    times = [0, *record["round_seconds"]]
    axes.step(times, range(len(times)), where="post", color=_COLOURS["gpugbm"])
    for stall in record["stalls"]:
        place = times[stall["round"]], stall["round"]
        text = f"{tables.change(stall)}: {stall['seconds']:.1f} s"
        axes.plot(*place, "o", color="#c22")
        axes.annotate(text, place, (-8, 6), textcoords="offset points", ha="right")
    axes.set(xlabel="seconds since fit was called", ylabel="rounds done", xlim=(0, None))
    outcome = "the local model" if record["same_model"] else "another model"
    axes.set_title(f"From one worker to four, three and two: {outcome}", loc="left")
    return figure


def _figure(hardware: str, n_columns: int = 1, height: float = 4.0) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(9, height), layout="constrained")
    figure.supxlabel(hardware, x=0.99, ha="right", size=8, color="0.4", parse_math=False)
    row = list(figure.subplots(1, n_columns, squeeze=False)[0])
    for axes in row:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, row


def _libraries(records: Records) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in tables.finished(record)))


def _style(name: str) -> dict[str, Any]:
    return {"label": _NAMES[name], "color": _COLOURS[name]}


def _lines(axes: Axes, records: Records, x: str, y: str, factor: float = 1.0) -> None:
    for name in _libraries(records):
        points = [(record[x], record["libraries"][name].get(y)) for record in records]
        known = np.array([point for point in points if point[1] is not None]).reshape(-1, 2)
        axes.plot(known[:, 0], factor * known[:, 1], marker="o", **_style(name))


def _legend(figure: Figure, axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    unique = dict(zip(labels, handles, strict=True))
    figure.legend(unique.values(), unique, loc="outside upper right", ncols=3, frameon=False)
