"""The thread pool that CPU kernels run on.

Numba's `parallel=True` can abort the process when two threads enter it at once, as Dask's threads
do. So kernels are serial and release the GIL, and each fit or prediction runs them on a pool of its
own.
"""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Self

from gpugbm_kernels.device import Item, Result


class Threads:
    """The calling thread and `n_threads - 1` helpers, which start when first needed."""

    def __init__(self, n_threads: int) -> None:
        self.n_threads = n_threads
        self._helpers: ThreadPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._helpers is not None:
            self._helpers.shutdown(cancel_futures=True)
            self._helpers = None

    def start(self, work: Callable[[], None]) -> Future[None]:
        """Run `work` on a helper thread, without waiting for it."""
        if self._helpers is None:
            self._helpers = ThreadPoolExecutor(self.n_threads - 1, "gpugbm")
        return self._helpers.submit(work)

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Return `function(item)` for each item, in order. The calling thread works too."""
        todo = list(items)
        n_helpers = min(self.n_threads, len(todo)) - 1
        if n_helpers <= 0:
            return [function(item) for item in todo]
        # A cancelled helper's `work` stays in the pool's queue for as long as the pool is busy. So
        # that it keeps no arrays alive, `work` refers only to these two containers, which end up
        # empty, and not to `function`.
        unclaimed = deque(enumerate(partial(function, item) for item in todo))
        results: dict[int, Result] = {}

        def work() -> None:
            while True:
                try:
                    index, call = unclaimed.popleft()
                except IndexError:
                    return
                results[index] = call()

        helpers = [self.start(work) for _ in range(n_helpers)]
        try:
            work()
        finally:
            unclaimed.clear()  # after an error or Ctrl-C, the helpers start nothing new
        for helper in helpers:
            if not helper.cancel():
                helper.result()
        return [results.pop(index) for index in range(len(todo))]

    def map_ranges(
        self, function: Callable[[int, int], Result], n: int, least: int
    ) -> list[Result]:
        """Divide `range(n)` evenly among the threads, and call `function(start, stop)` on each.

        It uses fewer threads if one would get under `least` items.
        """
        n_shares = max(1, min(self.n_threads, n // least))
        bounds = [n * share // n_shares for share in range(n_shares + 1)]
        return self.map(lambda share: function(*share), pairwise(bounds))
