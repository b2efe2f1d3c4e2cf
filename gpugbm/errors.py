"""gpugbm's only public exception class.

Bad input raises ValueError or TypeError, and a fit that would not fit in memory MemoryError.
"""

from typing import Any

from gpugbm.booster import Booster


class WorkerLostError(RuntimeError):
    """A Dask worker died, left or froze, and the fit could not go on without it.

    Attributes
    ----------
    worker : str
        The worker's address.
    booster : Booster or None
        The trees grown until then; None if the data had not been binned yet.
    """

    def __init__(self, message: str, worker: str, booster: Booster | None) -> None:
        super().__init__(message)
        self.worker = worker
        self.booster = booster

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.worker, self.booster), vars(self)
