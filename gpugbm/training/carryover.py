"""What a rank keeps for the fit's next attempt: the cuts, and a recent copy of its raw scores.

Without them, each change of workers would sort all columns again, and apply every tree so far to
every row, which takes about a tenth of the time that growing them took. Neither decides a model.
The next attempt would compute the very same values.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from time import monotonic
from typing import NamedTuple

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.cuts import Cuts
from gpugbm.data.meta_info import MetaInfo
from gpugbm.data.schema import Schema
from gpugbm.model.model import Model
from gpugbm.training.dataset import BinnedDataset, EvalDataset, initial_scores
from gpugbm_kernels.device import Array, Device, to_host

# Between two copies of the scores. A fit that is shorter than this makes none.
COPY_SECONDS = 10.0
# A partition's scores pass through every rank on their way, whereas the ranks apply trees to their
# own rows at the same time. So sending pays only from this many rounds for each rank.
_MIN_ROUNDS_PER_RANK = 8


class KeptCuts(NamedTuple):
    schema: Schema
    n_global_rows: int  # fewer, once a lost worker's rows have been dropped
    cuts: Cuts


class KeptScores(NamedTuple):
    n_rounds: int
    values: np.ndarray  # float64 [output, row] of one partition, on the host


@dataclass
class Carryover:
    """One worker's, for one fit. `has_room` says whether the host can spare that many bytes."""

    has_room: Callable[[int], bool]
    cuts: KeptCuts | None = None
    digest: str | None = None  # of the data that the scores are for
    # By the eval set's name, or None for the training set, and then by the partition's rows.
    scores: dict[str | None, dict[range, KeptScores]] = field(default_factory=dict)

    def keep_cuts(self, dataset: BinnedDataset) -> None:
        if dataset.cuts:
            self.cuts = KeptCuts(dataset.schema, dataset.info.n_global_rows, dataset.cuts)

    def find_cuts(self, schema: Schema, n_global_rows: int, collective: Collective) -> Cuts | None:
        """The cuts that any rank has kept for these rows. All ranks must call this together."""
        kept = self.cuts
        own = kept.cuts if kept and kept[:2] == (schema, n_global_rows) else None
        has_cuts = collective.allgather(own is not None)
        if all(has_cuts) or not any(has_cuts):
            return own
        sender = has_cuts.index(True)
        return collective.allgather(own if collective.rank == sender else None)[sender]


class ScoreKeeper:
    """Gives one attempt its raw scores to start from, and copies them as the fit goes on."""

    def __init__(self, carryover: Carryover, digest: str | None, collective: Collective) -> None:
        if carryover.digest != digest:
            carryover.digest, carryover.scores = digest, {}
        self._carryover, self._collective = carryover, collective
        self._live: dict[str | None, tuple[MetaInfo, Array]] = {}
        self._copied_at = monotonic()

    def raw_scores(
        self, model: Model, dataset: BinnedDataset | EvalDataset, device: Device
    ) -> Array:
        """As `dataset.raw_scores`. The caller must keep the array up to date with the model."""
        name, info = dataset.name if isinstance(dataset, EvalDataset) else None, dataset.info
        # A rank can be some rounds ahead of the client, and those rounds are grown again.
        kept = self._carryover.scores[name] = {
            rows: one
            for rows, one in self._carryover.scores.get(name, {}).items()
            if one.n_rounds <= model.n_rounds
        }
        if model.n_rounds >= _MIN_ROUNDS_PER_RANK * self._collective.size:
            # A GPU applies trees faster than the hosts could pass the scores on.
            lacking = set(info.row_ranges) - kept.keys() if device.kind == "cpu" else set()
            self._exchange(kept, lacking, model.n_outputs)
        scores, starts = initial_scores(model, info, device), []
        for rows, place in _places_of(info).items():
            starts.append(kept[rows].n_rounds if rows in kept else 0)
            if rows in kept:
                scores[:, place] = device.asarray(kept[rows].values)
        # The rows that are furthest behind catch up with the next ones, and so on.
        for start, stop in pairwise(sorted({*starts, model.n_rounds})):
            trees = model.trees[start * model.n_outputs : stop * model.n_outputs]
            if start == max(starts):
                dataset.add_scores(trees, scores, device)
                continue
            row_mask = np.repeat(np.less_equal(starts, start), list(map(len, info.row_ranges)))
            behind = device.asarray(np.flatnonzero(row_mask))
            selected = scores.take(behind, axis=1)
            dataset.add_scores(trees, selected, device, row_mask)
            scores[:, behind] = selected
        self._live[name] = info, scores
        return scores

    def after_round(self, n_rounds: int) -> None:
        if monotonic() - self._copied_at < COPY_SECONDS:
            return
        self._carryover.scores = {}
        if self._carryover.has_room(sum(scores.nbytes for _, scores in self._live.values())):
            self._carryover.scores = {
                name: {
                    rows: KeptScores(n_rounds, np.array(to_host(scores[:, place]), order="C"))
                    for rows, place in _places_of(info).items()
                }
                for name, (info, scores) in self._live.items()
            }
        self._copied_at = monotonic()

    def _exchange(self, kept: dict[range, KeptScores], lacking: set[range], n_outputs: int) -> None:
        """Add the lacking partitions' scores to `kept`, where another rank has them."""
        collective = self._collective
        by_rank = collective.allgather(({rows: kept[rows].n_rounds for rows in kept}, lacking))
        offers = {
            rows: (rank, n_rounds)
            for rank, (offered, _) in enumerate(by_rank)
            for rows, n_rounds in offered.items()
        }
        wanted = offers.keys() & set().union(*(lacked for _, lacked in by_rank))
        for rows in sorted(wanted, key=lambda rows: rows.start):
            sender, n_rounds = offers[rows]
            is_sender = sender == collective.rank
            values = kept.pop(rows).values if is_sender else np.zeros((n_outputs, len(rows)))
            collective.allreduce(values.view(np.int64))  # The others' zeros change no bit.
            if rows in lacking:
                kept[rows] = KeptScores(n_rounds, values)


def _places_of(info: MetaInfo) -> Mapping[range, slice]:
    """Where each partition lies among the rank's rows."""
    bounds = pairwise(accumulate(map(len, info.row_ranges), initial=0))
    return {rows: slice(*bound) for rows, bound in zip(info.row_ranges, bounds, strict=True)}
