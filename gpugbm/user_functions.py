"""What custom objectives and custom metrics have in common: how their signatures are read."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# The methods of a DMatrix or of LightGBM's Dataset that functions for those libraries call.
_DATASET_METHODS = ("get_label", "get_weight", "get_group", "get_uint_info", "num_row")


def qid_parameter(function: Callable[..., Any]) -> inspect.Parameter | None:
    """The parameter by which a function asks for the rows' queries, if it has one."""
    try:
        return inspect.signature(function).parameters.get("qid")
    except ValueError:  # Some compiled functions have no signature.
        return None


def accepts(function: Callable[..., Any], *keywords: str) -> bool:
    """Whether it can be called with two arrays and these keywords, as far as one can tell."""
    try:
        # A decorator may supply some arguments itself, so only the outermost signature counts.
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:
        return True
    try:
        signature.bind(None, None, **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


@contextmanager
def explaining_arguments() -> Iterator[None]:
    """Add a note to the error of a function that was written for `xgboost.train` or the like."""
    try:
        yield
    except AttributeError as error:
        if error.name in _DATASET_METHODS:
            error.add_note(
                "gpugbm passes two arrays, the targets first and the predictions second, where "
                "xgboost.train and lightgbm.train pass the predictions and then a data set."
            )
        raise
