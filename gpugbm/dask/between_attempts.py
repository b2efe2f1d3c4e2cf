"""Keeps a worker's `Carryover` from one attempt of a fit to the next, and frees it with the fit."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

from distributed import Worker

from gpugbm.dask.channel import Channel
from gpugbm.dask.scheduler_requests import IsQueued, scheduler_timeout, send_request
from gpugbm.dask.stored_block import memory_limit, process_bytes
from gpugbm.training.carryover import Carryover

_SPARE_SHARE = 0.6  # of the memory limit, from which on Dask spills; a copy is not worth that
_POLL_SECONDS = 0.5

# By the fit's id and the worker's address, as several workers may share one process.
_waiting: dict[tuple[str, str], Carryover] = {}


@contextmanager
def carrying_over(channel: Channel) -> Iterator[Carryover]:
    """Yield what this worker has kept for the fit. Unless the block ends the fit, keep it again."""
    worker, info = channel.worker, channel.info
    key = info.fit_id, info.addresses[info.rank]
    carryover = _waiting.pop(key, None) or Carryover(partial(_has_room, worker))
    try:
        yield carryover
    except BaseException:
        if carryover.cuts or carryover.scores:
            _waiting[key] = carryover
            channel.start_on_loop(_free_after_fit(worker, key, scheduler_timeout(info.timeout)))
        raise


def _has_room(worker: Worker, n_bytes: int) -> bool:
    return process_bytes() + n_bytes <= _SPARE_SHARE * memory_limit(worker)


async def _free_after_fit(worker: Worker, key: tuple[str, str], timeout: float) -> None:
    """This ends early if the next attempt takes the carryover."""
    fit_id, _ = key
    try:
        with suppress(OSError, RuntimeError):  # as a worker raises once it has closed
            while key in _waiting and await send_request(
                worker.scheduler, fit_id, IsQueued(), timeout
            ):
                await asyncio.sleep(_POLL_SECONDS)
    finally:
        _waiting.pop(key, None)
