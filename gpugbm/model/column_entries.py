"""A schema as the keys "n_features", "columns" and "inputs" of a model's document."""

from typing import Any

from gpugbm.checks import require
from gpugbm.data.schema import Inputs, Schema
from gpugbm.model import scalars


def to_document(schema: Schema) -> dict[str, Any]:
    # Hashed features may number millions, so a column of plain numbers is listed only for its name.
    listed = range(schema.n_features) if schema.names else sorted({*schema.codes, *schema.kinds})
    inputs = schema.inputs
    return {
        "n_features": schema.n_features,
        "columns": [_entry(schema, column) for column in listed],
        "inputs": inputs and {"is_frame": inputs.is_frame, "has_margin": inputs.has_margin},
    }


def _entry(schema: Schema, column: int) -> dict[str, Any]:
    entry: dict[str, Any] = {"index": column}
    if schema.names:
        entry["name"] = schema.names[column]
    entry["kind"] = schema.kind(column)
    if schema.inputs and column in schema.inputs.has_zone:
        entry["has_zone"] = schema.inputs.has_zone[column]
    if column in schema.codes:
        entry["ordered"] = column in schema.orders
        entry["categories"] = list(map(scalars.encode, schema.codes[column]))
    return entry


def from_document(document: dict[str, Any]) -> Schema:
    """Undo `to_document`. What it cannot have written raises an error, of one type or another."""
    entries = {entry["index"]: entry for entry in document["columns"]}
    n_features, inputs = document["n_features"], document["inputs"]
    require(list(map(type, entries)) == [int] * len(document["columns"]), "an index is wrong")
    names = None
    if any("name" in entry for entry in entries.values()):
        names = tuple(entries[column]["name"] for column in range(len(entries)))
    kinds = {column: entry["kind"] for column, entry in entries.items()}
    zones = {at: _flag(entry, "has_zone") for at, entry in entries.items() if "has_zone" in entry}
    require(all(kinds[column] == "datetime" for column in zones), "only datetimes have a zone")

    categories: dict[int, tuple[Any, ...]] = {}
    orders: dict[int, tuple[Any, ...]] = {}
    for column, entry in entries.items():
        if "categories" in entry:
            require(isinstance(entry["categories"], list), "categories are not a list")
            values = tuple(map(scalars.decode, entry["categories"]))
            (orders if _flag(entry, "ordered") else categories)[column] = values
    if inputs is not None:
        inputs = Inputs(_flag(inputs, "is_frame"), _flag(inputs, "has_margin"), zones)
    unusual = {column: kind for column, kind in kinds.items() if kind not in ("number", "text")}
    schema = Schema(n_features, names, categories, unusual, inputs, orders)
    schema.check()
    require(
        all(schema.kind(column) == kind for column, kind in kinds.items()),
        "a column's categories are not of its kind",
    )
    return schema


def _flag(document: dict[str, Any], name: str) -> bool:
    require(isinstance(document[name], bool), f"{name!r} is neither true nor false")
    return document[name]
