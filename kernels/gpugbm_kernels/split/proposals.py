"""Lets ranks that have searched different features agree on each node's best split.

Each rank writes its own best to its row of `TreeBuffers.proposals`, and leaves the others zero. An
allreduce then gives every rank all rows. A row has `PROPOSAL_WORDS` for a `Split`, and then the
words of its set of categories.

Once NCCL is aborted, an allreduce leaves any bits behind, and the queued work still runs. The host
discards that tree, but an illegal address would spoil the worker's CUDA context for good. So no
word that has been summed serves as an index unless it was checked.
"""

from gpugbm_kernels.device import Array
from gpugbm_kernels.intrinsics import float64_bits, float64_from_bits, inlined
from gpugbm_kernels.layout import NONE, PROPOSAL_WORDS
from gpugbm_kernels.split.gain import Split, outranks


@inlined
def write_proposal(row: Array, split: Split, category_set: Array) -> None:
    """The feature is stored plus one, so that a row of zeros proposes no split."""
    row[0], row[1], row[2] = (
        float64_bits(split.children_gain),
        split.left_gradient,
        split.left_hessian,
    )
    row[3], row[4], row[5] = split.feature + 1, split.bin, split.missing_left
    for word in range(len(category_set)):
        row[PROPOSAL_WORDS + word] = category_set[word]


@inlined
def _exists(split: Split, features: Array) -> bool:
    return 0 <= split.feature < len(features) and 0 <= split.bin <= features[split.feature].n_bins


@inlined
def read_best_proposal(rows: Array, features: Array, worst: Split, category_set: Array) -> Split:
    """The best of all ranks' `rows`, whose set is copied to `category_set`; or else `worst`."""
    best, best_rank = worst, NONE
    for rank in range(len(rows)):
        row = rows[rank]
        split = Split(float64_from_bits(row[0]), row[1], row[2], row[3] - 1, row[4], row[5])
        if not _exists(split, features):
            continue
        if outranks(split.children_gain, split.feature, split.bin, best):
            best, best_rank = split, rank
    for word in range(0 if best_rank == NONE else len(category_set)):
        category_set[word] = rows[best_rank, PROPOSAL_WORDS + word]
    return best
