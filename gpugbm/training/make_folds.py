"""Follows a job's `FoldPlan`: makes a rank's folds, and checks that each can be trained."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpugbm.collective import Collective
from gpugbm.data.classes import with_class_weight
from gpugbm.data.columns.base import as_scalars
from gpugbm.data.error_messages import listed
from gpugbm.data.meta_info import MetaInfo
from gpugbm.fold_plan import (
    HELD_OUT,
    NEVER_HELD_OUT,
    TRAINING,
    DealFolds,
    FoldPlan,
    FoldRule,
    HoldOutFraction,
    ListedFolds,
    NumberedFolds,
)
from gpugbm.limits import check_fold_count
from gpugbm.notices import Notice
from gpugbm.params import Params
from gpugbm.training.dealing import deal_folds, deal_fraction
from gpugbm.training.folds import Folds, HeldOut, select_info, spread
from gpugbm.training.memory import check_memory, fold_bytes
from gpugbm_kernels.device import Array, Device, to_host


def make_folds(
    plan: FoldPlan,
    params: Params,
    info: MetaInfo,
    device: Device,
    collective: Collective,
    notices: list[Notice],
) -> Folds:
    """Divide rows whose `info` has no class weights yet. All ranks must call this together."""
    n_folds, divisions = _divide(plan.rule, info, device, collective)
    check_memory(fold_bytes(params, info, n_folds, device), device)
    masks, held_out = device.xp.empty((n_folds, info.n_rows), np.uint8), []
    for fold, (is_training, is_held_out) in enumerate(divisions):
        masks[fold] = is_training
        rows = device.xp.flatnonzero(is_held_out).astype(np.int32)
        held_out.append(HeldOut(rows, select_info(info, rows, device, collective)))
    folds = Folds((info,) * n_folds, masks, tuple(held_out))
    _check_folds(folds, device, collective)
    if isinstance(plan.rule, DealFolds):
        notices += _explain_never_held_out(folds, device, collective)
    # Rows that are dealt without groups are dealt by query.
    is_by_query = isinstance(plan.rule, HoldOutFraction) or (
        isinstance(plan.rule, DealFolds) and plan.rule.groups is None and info.groups is None
    )
    if info.qid is not None and not is_by_query:
        notices += _explain_divided_queries(folds, device, collective)
    weighted = tuple(
        HeldOut(rows, with_class_weight(selected, plan.class_weight, collective))
        for rows, selected in held_out
    )
    return Folds(_weigh_classes(folds, params, device, collective), folds.is_training, weighted)


def _divide(
    rule: FoldRule, info: MetaInfo, device: Device, collective: Collective
) -> tuple[int, Iterator[tuple[Array, Array]]]:
    """The number of folds, and for each one which rows train and which are held out: bool [row]."""

    def own(column: np.ndarray) -> Array:
        return device.asarray(column[info.positions()])

    match rule:
        case ListedFolds(roles):
            return len(roles), ((mine == TRAINING, mine == HELD_OUT) for mine in map(own, roles))
        case HoldOutFraction(fraction, seed):
            numbers, distinct = deal_fraction(info, fraction, seed, device, collective), [0]
        case DealFolds(n_folds, seed, given):
            groups = info.groups if given is None else own(given)
            groups = info.qid if groups is None else groups
            numbers = deal_folds(info, groups, n_folds, seed, device, collective)
            distinct = list(range(n_folds))
        case NumberedFolds(given):
            numbers = device.asarray(info.folds) if given is None else own(given)
            distinct = _list_fold_numbers(numbers, collective)
    return len(distinct), ((numbers != number, numbers == number) for number in distinct)


def _list_fold_numbers(numbers: Array, collective: Collective) -> list[int]:
    mine = np.unique(to_host(numbers))
    mine = mine[mine != NEVER_HELD_OUT]
    check_fold_count(len(mine))  # before they are sent, as they may be as many as the rows
    distinct = np.unique(np.concatenate(collective.allgather(mine)))
    check_fold_count(len(distinct))
    if not len(distinct):
        raise ValueError(
            f"folds holds no row out: it is {NEVER_HELD_OUT} wherever a row has weight."
        )
    return distinct.tolist()


def _check_folds(folds: Folds, device: Device, collective: Collective) -> None:
    """Raise if a fold has nothing to measure, nothing to train on, or lacks a class."""
    info = folds.infos[0]
    # A fold may lack one of several labels, since it still has an output for it.
    classes = None if info.is_multilabel else info.classes
    # A model that is being continued may have classes that none of these rows has.
    occurs = classes is not None and info.class_totals(device, collective) > 0
    for fold, training in enumerate(folds.training_infos(device, collective)):
        n_held_out = folds.held_out[fold].info.n_global_rows
        if not n_held_out or not training.n_global_rows:
            what = "train on" if n_held_out else "hold out"
            raise ValueError(f"Fold {fold} has no row of nonzero weight to {what}.")
        if classes is None:
            continue
        is_absent = occurs & (training.class_totals(device, collective) == 0)
        if absent := as_scalars(classes[is_absent]):
            raise ValueError(
                f"Fold {fold} has no training row of the class {listed(absent)}, so the folds' "
                "mean could never predict it. Choose folds that all train on every class, or "
                "merge the rare classes."
            )


def _explain_never_held_out(
    folds: Folds, device: Device, collective: Collective
) -> Iterator[Notice]:
    info = folds.infos[0]
    rows = device.xp.flatnonzero(folds.is_training.all(axis=0))
    kept = select_info(info, rows, device, collective)
    if kept.n_global_rows:
        yield Notice(
            f"Every fold trains on {kept.n_global_rows:,} row(s), as holding them out would leave "
            "it without one of the classes. They have no out-of-fold prediction, and no part in "
            "the scores."
        )


def _explain_divided_queries(
    folds: Folds, device: Device, collective: Collective
) -> Iterator[Notice]:
    def all_queries(info: MetaInfo) -> np.ndarray:
        return np.concatenate(collective.allgather(np.unique(to_host(info.qid))))

    for fold, training in enumerate(folds.training_infos(device, collective)):
        if np.isin(all_queries(folds.held_out[fold].info), all_queries(training)).any():
            yield Notice(
                f"Fold {fold} trains on some rows of a query and holds out others, so its scores "
                "are of parts of queries that it has seen. To keep queries whole, give folds a "
                "number and no groups, or pass groups=qid to a splitter such as GroupKFold."
            )
            return


def _weigh_classes(
    folds: Folds, params: Params, device: Device, collective: Collective
) -> tuple[MetaInfo, ...]:
    """Each fold's info with class weights. Balanced ones follow from its training rows alone."""
    info = folds.infos[0]
    if params.class_weight != "balanced":
        return (with_class_weight(info, params.class_weight, collective).on(device),) * len(folds)
    infos = []
    for fold, training in enumerate(folds.training_infos(device, collective)):
        weight = with_class_weight(training, params.class_weight, collective).on(device).weight
        rows = folds.training_rows(fold, device)
        infos.append(replace(info, weight=spread(weight, rows, info.n_rows, 0.0, device)))
    return tuple(infos)
