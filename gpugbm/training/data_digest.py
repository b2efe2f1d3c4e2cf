"""A digest of a fit's data, by which a resumed fit knows that it has the same data as before.

Each row is hashed together with its global row number, and the hashes are added modulo 2**64. The
sum thus depends on the rows and their order, but not on which rank holds which.

Checkpoints are named after the digest, so a change here would orphan the stored ones.
"""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.columns.base import as_scalars
from gpugbm.data.meta_info import MetaInfo
from gpugbm.data.row_hashes import mix_bins, mix_values, sum_feature_hashes
from gpugbm.data.tables.base import Table
from gpugbm.fold_plan import HELD_OUT, FoldPlan
from gpugbm.model.format_1 import schema_to_document
from gpugbm.params import Params
from gpugbm.training.constraints import reordered_directions
from gpugbm.training.dataset import BinnedDataset, EvalDataset
from gpugbm.training.folds import Folds
from gpugbm_kernels.device import Array, Device


def digest_data(
    params: Params,
    dataset: BinnedDataset,
    eval_datasets: Sequence[EvalDataset],
    device: Device,
    collective: Collective,
) -> str:
    """It covers all that decides the trees and the metrics, but not how bins are stored."""
    info, layout = dataset.info, dataset.layout
    row_hash = hash_binned_rows(dataset, device) if dataset.row_hash is None else dataset.row_hash
    totals = np.array([row_hash, *(one.row_hash for one in eval_datasets)], np.int64)
    digest = hashlib.sha256(collective.allreduce(totals).tobytes())
    *_, places = layout.list_bins()
    digest.update(layout.edges[places].tobytes())
    classes = None if info.classes is None else info.classes.tolist()
    digest.update(ascii((schema_to_document(dataset.schema), classes)).encode())
    if orders := dataset.schema.orders:
        digest.update(ascii(sorted(orders.items())).encode())
    # A checkpoint's name covers the values of a series, but not the labels that may reorder them.
    if directions := reordered_directions(params.monotone_constraints, dataset.schema):
        digest.update(str(directions).encode())
    return digest.hexdigest()


def hash_binned_rows(dataset: BinnedDataset, device: Device) -> int:
    """One rank's term for the training rows."""
    hashes = _hash_meta_info(dataset.info, device)
    mix_bins(hashes, dataset.layout, dataset.bins, device)
    return int(hashes.sum())


def digest_folds(
    data_digest: str, plan: FoldPlan, folds: Folds, device: Device, collective: Collective
) -> str:
    """Extend the data's digest with what each row does in each fold, and how those are judged.

    The data's own digest stays in front, where `differ_only_in_folds` finds it.
    """
    hashes = folds.infos[0].row_numbers(device.xp)
    for is_training, held_out in zip(folds.is_training, folds.held_out, strict=True):
        roles = is_training.astype(np.int64)
        roles[held_out.rows] = HELD_OUT
        mix_values(hashes, roles, device)
    total = collective.allreduce(np.array([int(hashes.sum())], np.int64)).item()
    weights, classes = plan.class_weight, folds.infos[0].classes
    if isinstance(weights, Mapping) and classes is not None:
        weights = [weights.get(label, 1.0) for label in as_scalars(classes)]
    text = ascii((total, plan.is_cross_validation, weights))
    return f"{data_digest}/{hashlib.sha256(text.encode()).hexdigest()}"


def differ_only_in_folds(digest: str, other: str) -> bool:
    return digest != other and digest.partition("/")[0] == other.partition("/")[0]


def hash_eval_rows(info: MetaInfo, tables: Sequence[Table], device: Device) -> int:
    """One rank's term for an eval set. That has no bins, so its features' values are hashed."""
    hashes = _hash_meta_info(info, device)
    return (int(hashes.sum()) + sum_feature_hashes(hashes, tables, device)).item()


def _hash_meta_info(info: MetaInfo, device: Device) -> Array:
    hashes = info.row_numbers(device.xp)
    for values in (info.target, info.weight, info.base_margin, info.qid):
        if values is not None:
            mix_values(hashes, values, device)
    return hashes
