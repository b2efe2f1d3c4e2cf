"""Brings the warnings of lazy predictions from the workers to the user."""

from collections.abc import Callable, Iterable
from typing import Any

import distributed

from gpugbm.notices import redirecting_warnings


class ForwardingWarnings:
    """A function whose warnings reach the cluster's clients, each once from each worker.

    `told` are the texts that the caller has already been given.
    """

    def __init__(self, function: Callable[..., Any], told: Iterable[str] = ()) -> None:
        self._function = function
        self._sent = set(told)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        with redirecting_warnings(self._send):
            return self._function(*arguments, **options)

    def _send(self, text: str) -> None:
        if text not in self._sent:
            self._sent.add(text)
            distributed.warn(text)
