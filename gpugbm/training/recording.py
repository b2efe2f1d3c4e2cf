"""Lets a rank queue a round's work, allreduces included, and wait for the device only once."""

from collections.abc import Callable, Hashable
from functools import partial

from gpugbm.collective import Collective
from gpugbm_kernels.device import Device, Recorder


class RankRecorder:
    """Extends a device's `Recorder` to work that takes arguments, and that calls `allreduce`."""

    def __init__(self, recorder: Recorder, collective: Collective) -> None:
        self._recorder, self._collective = recorder, collective
        # For each work and its arguments: what the recorder knows it by, and then how many
        # allreduces it makes, and their bytes.
        self._known: dict[Hashable, tuple[Callable[[], None], int, int]] = {}

    def replay(self, queue_work: Callable[..., None], *arguments: Hashable) -> None:
        """Queue what `queue_work(*arguments)` queues, from a recording where that is possible."""
        collective, key = self._collective, (queue_work, arguments)
        if collective.sums_on_host:
            queue_work(*arguments)
            return
        calls, sent = collective.calls, collective.bytes
        if known := self._known.get(key):
            self._recorder.replay(known[0])
            # A recorded allreduce bypasses the collective's counters, which the report shows.
            collective.calls, collective.bytes = calls + known[1], sent + known[2]
        else:
            self._recorder.replay(work := partial(queue_work, *arguments))
            self._known[key] = work, collective.calls - calls, collective.bytes - sent

    def close(self) -> None:
        self._recorder.close()
        self._known.clear()


def wait_for_device(device: Device, collective: Collective) -> None:
    if collective.on_stream:
        collective.wait()  # Unlike the device's wait, this one ends if a peer is lost.
    else:
        device.wait()
