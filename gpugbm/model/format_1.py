"""Model format 1, which release 0.1.0 wrote: its schema, and its upgrade to format 2."""

from dataclasses import replace
from typing import Any

import numpy as np

from gpugbm.checks import require
from gpugbm.data.schema import Category, Inputs, Schema
from gpugbm.model import column_entries, scalars


def upgrade(document: dict[str, Any]) -> dict[str, Any]:
    """Only the columns and the classes are spelled differently, and the fit was not recorded."""
    schema, classes = schema_from_document(document["schema"]), document["classes"]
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


def schema_to_document(schema: Schema) -> dict[str, Any]:
    """The schema without `inputs` and `orders`.

    Checkpoints' names hash this exact form, so it cannot change. Today's model files have
    another, in `column_entries.py`.
    """
    return {
        "n_features": schema.n_features,
        "names": None if schema.names is None else list(schema.names),
        "categories": [
            {"column": column, "kind": schema.kind(column), "values": list(map(str, values))}
            for column, values in sorted(schema.categories.items())
        ],
        "kinds": [
            {"column": column, "kind": kind} for column, kind in sorted(schema.kinds.items())
        ],
    }


def schema_from_document(document: Any) -> Schema:
    """Undo `schema_to_document`. Raises ValueError for anything that it cannot have written."""
    try:
        names = document["names"]
        schema = Schema(
            document["n_features"],
            None if names is None else tuple(names),
            {entry["column"]: _parse_categories(entry) for entry in document["categories"]},
            {entry["column"]: entry["kind"] for entry in document["kinds"]},
        )
        schema.check()
        require(schema_to_document(schema) == document, "it has stray or repeated entries")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(f"The schema is damaged: {cause}.") from error
    return schema


def _parse_categories(entry: dict[str, Any]) -> tuple[Category, ...]:
    if entry["kind"] == "text":
        return tuple(entry["values"])
    return tuple(
        int(text) if text.removeprefix("-").isdigit() else float(text) for text in entry["values"]
    )
