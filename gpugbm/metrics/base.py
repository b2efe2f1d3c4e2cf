"""What a metric is, and what it is given."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.meta_info import MetaInfo
from gpugbm.data.queries import Queries
from gpugbm_kernels.device import Array, Device


class EvalData:
    """One rank's targets and weights of an eval set, with the ways to combine all ranks' rows.

    Each of its methods is a collective call, so all ranks must use it alike.
    """

    def __init__(self, name: str, info: MetaInfo, device: Device, collective: Collective) -> None:
        self.name, self.info = name, info.on(device)
        self.device, self.collective = device, collective

    def gather(self, values: Array) -> Array:
        """Join all ranks' float64 or int64 [k, row] in the user's order of rows, on every rank."""
        if self.collective.size == 1 and len(self.info.row_ranges) == 1:
            return values
        whole, done = self.device.xp.zeros((len(values), self.info.n_global_rows), values.dtype), 0
        for rows in self.info.row_ranges:
            whole[:, rows.start : rows.stop] = values[:, done : done + len(rows)]
            done += len(rows)
        # A cell is zero on all ranks but one, so the integer sum of its bits is that rank's value.
        self.collective.allreduce(whole.view(np.int64))
        return whole

    def gather_truth(self) -> tuple[Array, Array | None]:
        """The targets and the weights of all ranks' rows."""
        weight = None if self.info.weight is None else self.gather(self.info.weight[None])[0]
        return self.gather(self.info.target), weight

    def gather_qid(self) -> Array:
        """The queries of all ranks' rows: int64 [row]."""
        return self.gather(self.device.asarray(self.info.qid)[None])[0]

    def make_queries(self) -> Queries:
        return Queries(self.info.qid, self.info.row_numbers(), self.device, self.collective)


# Takes this rank's predictions on the target's scale, float64 [output, row], and returns the
# metric's value over all ranks' rows. All ranks must call it together.
Evaluator = Callable[[Array], float]


@dataclass(frozen=True)
class MetricSpec:
    """A metric, built in or the user's, before it has been given an eval set."""

    # Does the work that is the same in every round, such as sorting the rows by query.
    make_evaluator: Callable[[EvalData], Evaluator]
    greater_is_better: bool = False
    needs_calibration: bool = False  # It judges the probabilities, and not only their order.
    # Roughly what it allocates beyond a mean, for each of a rank's rows, and for each row that it
    # gathers from all ranks.
    bytes_per_row: int = 0
    bytes_per_global_row: int = 0
    # Raises ValueError if the metric is undefined for one of the targets, float64 [target, row].
    check_target: Callable[[Array], None] | None = None
    function: Callable[..., float] | None = None  # the user's; None for a built-in metric

    @property
    def sign(self) -> float:
        """Times a value, it gives a score, of which greater is better."""
        return 1.0 if self.greater_is_better else -1.0
