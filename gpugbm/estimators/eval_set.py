"""Eval sets, on which a fit computes its metrics, and the checks of `fit`'s data arguments."""

from dataclasses import KW_ONLY, dataclass
from typing import Any

from gpugbm.data.error_messages import listed
from gpugbm.data.partition import Partition, target_names
from gpugbm.estimators.dataset import Dataset, refuse_dataset
from gpugbm.fold_plan import HELD_OUT_NAME
from gpugbm.notices import Notice
from gpugbm.params import Params, Task
from gpugbm.training.fit_checks import stops_on_training_data


@dataclass(frozen=True, eq=False)
class EvalSet:
    """An eval set with weights, margins, queries or a name, which a plain ``(X, y)`` lacks.

    Parameters
    ----------
    X, y, sample_weight, base_margin, qid
        As in `fit`.
    name : str, optional
        Its key in `evals_result_`. The default is "validation_0", "validation_1", ... by position.
    """

    X: Any
    y: Any
    _: KW_ONLY
    sample_weight: Any = None
    base_margin: Any = None
    qid: Any = None
    name: str | None = None


def name_eval_sets(eval_set: Any) -> dict[str, Partition]:
    """Turn `fit`'s `eval_set` argument into a partition for each name, in the user's order."""
    if eval_set is None:
        return {}
    if isinstance(eval_set, EvalSet | Dataset):
        eval_set = [eval_set]
    if not isinstance(eval_set, list | tuple) or not all(map(_is_eval_set, eval_set)):
        raise TypeError("eval_set must be a list of (X, y) pairs or of EvalSet: eval_set=[(X, y)]")
    partitions = {}
    for position, entry in enumerate(eval_set):
        refuse_dataset(entry, "an eval set")
        given = entry if isinstance(entry, EvalSet) else EvalSet(*entry)
        refuse_dataset(given.X, "an eval set")
        name = f"validation_{position}" if given.name is None else given.name
        if not isinstance(name, str):
            raise TypeError(f"an eval set's name must be a string, not {name!r}")
        if name in partitions:
            raise ValueError(f"two eval sets are named {name!r}")
        partitions[name] = Partition(
            given.X, given.y, given.sample_weight, given.base_margin, given.qid
        )
    return partitions


def check_fit_arguments(
    params: Params,
    data: Partition,
    names_in_y: list[str],
    eval_data: dict[str, Partition],
    *,
    has_callbacks: bool,
) -> list[Notice]:
    """Raise if the parameters need an argument that is missing. This reads no rows.

    Returns the warnings about arguments that would have no effect, or a misleading one.
    """
    notices, holds_out = [], params.validation_fraction is not None
    if not (eval_data or holds_out) and params.early_stopping_rounds is not None:
        raise ValueError(
            "early_stopping_rounds needs an eval set: fit(X, y, eval_set=[(X2, y2)]), or set "
            "validation_fraction to hold out some of the training rows"
        )
    if not (eval_data or holds_out) and params.eval_metric is not None:
        notices.append(Notice("eval_metric has no effect, as fit was given no eval_set"))
    if holds_out and HELD_OUT_NAME in eval_data:
        raise ValueError(
            f"validation_fraction needs the eval set name {HELD_OUT_NAME!r} for itself"
        )
    if params.early_stopping_rounds is None and params.early_stopping_min_delta:
        notices.append(
            Notice("early_stopping_min_delta has no effect without early_stopping_rounds")
        )
    if params.early_stopping_rounds is None and holds_out and not has_callbacks:
        text = (
            "validation_fraction holds rows out of training, but nothing stops on them. Set "
            "early_stopping_rounds too."
        )
        notices.append(Notice(text))
    check_required_arguments(params.task, "fit", data)
    for name, partition in eval_data.items():
        check_required_arguments(
            params.task, f"the eval set {name!r}", partition, how="EvalSet(X, y, qid=...)"
        )
        check_target_order(names_in_y, partition.y, f"the eval set {name!r}")
        if data.base_margin is not None and partition.base_margin is None:
            raise ValueError(
                f"fit has a base_margin, but the eval set {name!r} has none, so its scores would "
                "mislead: pass EvalSet(X, y, base_margin=...)"
            )
        if data.base_margin is None and partition.base_margin is not None:
            text = (
                f"The eval set {name!r} has a base_margin, but fit has none, so its scores mislead"
            )
            notices.append(Notice(text))
    if params.early_stopping_rounds is not None and not holds_out:
        # The ranks also check whether the last eval set is the training data, by comparing rows.
        # They never see training rows of weight zero, though, and would miss that case.
        *_, (name, last) = eval_data.items()
        if last.X is data.X and last.y is data.y and last.sample_weight is None:
            notices.append(stops_on_training_data(name))
    return notices


def check_required_arguments(
    task: Task, where: str, partition: Partition, how: str = "qid=..."
) -> None:
    """Raise unless there is a `y`, and a `qid` exactly if the task is ranking.

    For the message, `where` names the call or the eval set, and `how` shows how to pass a `qid`.
    """
    if partition.y is None:
        raise ValueError(f"{where} requires y to be passed, but the target y is None")
    if task == "ranking" and partition.qid is None:
        raise ValueError(f"{where} needs each row's query: pass {how}")
    if task != "ranking" and partition.qid is not None:
        raise ValueError(f"{where} has a qid, which only a ranker can use")


def check_target_order(trained: list[str], y: Any, where: str) -> None:
    """Unlike X's columns, y's go by position, so the same names in another order are a mistake."""
    names = target_names(y)
    if names != trained and sorted(names) == sorted(trained):
        raise ValueError(
            f"{where} has the columns of y in another order than the training data, where they "
            f"are {listed(trained)}. Put them in that order."
        )


def _is_eval_set(entry: Any) -> bool:
    is_pair = isinstance(entry, list | tuple) and len(entry) == 2
    return is_pair or isinstance(entry, EvalSet | Dataset)
