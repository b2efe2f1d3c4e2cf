"""Lets each parameter be declared and documented once, for every estimator that takes it.

scikit-learn finds an estimator's parameters in the signature of its `__init__`, so each class needs
one that spells out all of them. `@estimator` has `dataclass` write it.
"""

import inspect
import re
from dataclasses import dataclass
from typing import Any, TypeVar, dataclass_transform

from gpugbm.estimators.hints import explains_keywords

Class = TypeVar("Class", bound=type)

_HEADING = re.compile(r"^(\w[\w ]*)\n-{3,}\n", re.MULTILINE)
_INHERITED_SECTIONS = ("Parameters", "Attributes")


@dataclass_transform(kw_only_default=True, eq_default=False)
def estimator(cls: Class) -> Class:
    """Declare an estimator, or a mixin that adds parameters to one.

    The class's annotated attributes join its bases' in an explicit, keyword-only `__init__`. The
    Parameters and Attributes sections of its docstring join theirs in the same way.
    """
    declared: Any = cls
    declared._own_sections = _split_sections(cls.__doc__ or "")
    dataclass(kw_only=True, eq=False, repr=False, match_args=False)(declared)
    declared.__init__ = explains_keywords(declared.__init__)
    declared.__doc__ = _merge_docstrings(cls)
    return cls


def _split_sections(docstring: str) -> dict[str, str]:
    """Split a numpydoc docstring into its texts by heading. The summary has the heading ""."""
    summary, *rest = _HEADING.split(inspect.cleandoc(docstring))
    return {"": summary} | dict(zip(rest[::2], rest[1::2], strict=True))


def _merge_docstrings(cls: type) -> str:
    """The class's own docstring, with its bases' Parameters and Attributes ahead of its own."""
    sections_by_class = [vars(base).get("_own_sections", {}) for base in reversed(cls.__mro__)]
    inherited = {
        heading: "\n".join(own[heading].strip() for own in sections_by_class if heading in own)
        for heading in _INHERITED_SECTIONS
    }
    own = {
        heading: text for heading, text in sections_by_class[-1].items() if heading not in inherited
    }
    blocks = [own.pop("").strip()]
    for heading, text in (inherited | own).items():
        if text:
            blocks.append(f"{heading}\n{'-' * len(heading)}\n{text.strip()}")
    return "\n\n".join(blocks) + "\n"
