"""Times as float64 seconds. An instant gives the same float whatever its unit, zone or library.

Dates and datetimes count from the start of 1970 in UTC, and those without a zone are taken as UTC.
A time of day is the duration since midnight.
"""

import datetime as dt
import re
from typing import Any

import numpy as np

from gpugbm.data.arrays import module_of
from gpugbm.data.schema import Kind
from gpugbm_kernels.device import Array

NAT = -(2**63)  # a missing time, as the int64 count of ticks that NumPy stores
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_EPOCH = dt.datetime(1970, 1, 1)
_FRACTION = re.compile(r"[.,](\d+)")
# Years and months have no fixed length, so a duration with them is not read.
_DURATION = re.compile(
    r"(-?)P(?=.)(?:(\d+)W)?(?:(-?\d+)D)?"
    r"(?:T(?=.)(?:(\d+)H)?(?:(\d+)M)?(?:(\d+)(?:[.,]\d+)?S)?)?"  # The fraction is read apart.
)


def to_seconds(times: Array) -> Array:
    """An array of datetime64 or timedelta64 as seconds, with NaN for NaT."""
    unit, _ = np.datetime_data(times.dtype)
    unit = "ns" if unit in ("ps", "fs", "as") else unit if unit in _TICKS_PER_SECOND else "s"
    dtype = np.dtype(f"{times.dtype.kind}8[{unit}]")
    ticks = (times if times.dtype == dtype else times.astype(dtype)).view(np.int64)
    counted = _ticks_to_seconds(ticks, _TICKS_PER_SECOND[unit])
    return module_of(ticks).where(ticks == NAT, np.nan, counted)


def object_to_seconds(time: Any) -> float:
    """One date, datetime, time of day or duration of Python, pandas or NumPy as seconds."""
    if isinstance(time, np.generic):
        return to_seconds(np.asarray([time])).item()
    return _with_nanoseconds(time, getattr(time, "nanosecond", 0) + getattr(time, "nanoseconds", 0))


def iso_to_seconds(text: str, kind: Kind) -> tuple[float, bool]:
    """A time of this kind in ISO 8601 as seconds, and whether it is a datetime with a zone."""
    fraction = _FRACTION.search(text)
    nanoseconds = int(fraction[1][:9].ljust(9, "0")) if fraction else 0
    if kind == "datetime":
        time = dt.datetime.fromisoformat(text)
        return _with_nanoseconds(time, nanoseconds % 1000), time.tzinfo is not None
    if duration := _DURATION.fullmatch(text):
        weeks, days, hours, minutes, seconds = (int(part or 0) for part in duration.groups()[1:])
        minutes += 60 * (hours + 24 * (days + 7 * weeks))
        ticks = (60 * minutes + seconds) * 10**9 + nanoseconds
        return _ticks_to_seconds(-ticks if duration[1] else ticks, 10**9), False
    if ":" not in text:  # Python would take "15" for three in the afternoon.
        raise ValueError(text)
    return _with_nanoseconds(dt.time.fromisoformat(text), nanoseconds % 1000), False


def _with_nanoseconds(time: Any, nanoseconds: int) -> float:
    """Python's times end at microseconds. pandas and text may hold these nanoseconds besides."""
    if isinstance(time, dt.time):
        time = dt.datetime.combine(_EPOCH, time, tzinfo=None)
    if isinstance(time, dt.datetime):
        time = (
            dt.datetime.combine(time.date(), time.time())
            - _EPOCH
            - (time.utcoffset() or dt.timedelta())
        )
    elif isinstance(time, dt.date):
        time = time - _EPOCH.date()
    microseconds = (time.days * 86_400 + time.seconds) * 10**6 + time.microseconds
    return _ticks_to_seconds(microseconds * 1000 + nanoseconds, 10**9)


def _ticks_to_seconds(ticks: Array, per_second: int) -> Array:
    """Whole seconds are split off before any rounding, so the unit cannot change the result."""
    whole, fraction = divmod(ticks, per_second)
    return whole + fraction / per_second
