"""Turns a document of format 1, which release 0.1.0 wrote, into one of format 2."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpugbm.data.schema import Inputs, Schema
from gpugbm.model import column_entries, scalars


def upgrade(document: dict[str, Any]) -> dict[str, Any]:
    """Only the columns and the classes are spelled differently, and the fit was not recorded."""
    schema, classes = Schema.from_document(document["schema"]), document["classes"]
    if inputs := document.get("inputs"):
        zones = {entry["column"]: entry["has_zone"] for entry in inputs["datetimes"]}
        schema = replace(schema, inputs=Inputs(inputs["is_frame"], inputs["has_margin"], zones))
    if classes is not None:
        labels = [scalars.from_text(name, text) for name, text in classes["labels"]]
        if scalars.NUMPY_TIME.fullmatch(classes["dtype"]):  # They are counts of the dtype's unit.
            labels = list(np.array(labels, classes["dtype"]))
        classes = classes | {"labels": list(map(scalars.encode, labels))}
    unknown = dict.fromkeys(["task", "params", "progress"])
    return document | column_entries.to_document(schema) | {"classes": classes} | unknown
