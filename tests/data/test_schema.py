import json
import pickle

import numpy as np
import pytest

from gpugbm.data.schema import Schema
from gpugbm.model.format_1 import schema_from_document, schema_to_document

TEXT = tuple(sorted(["", " ", "\0", "a\0", "1", "nan", '"', "</b>", "\n", "é", "\ud800", "🙂"]))
SCHEMA = Schema(
    len(TEXT),
    TEXT,
    {0: TEXT, 2: (-np.inf, -3, 5e-324, 0.1, 2**63 + 1, np.inf)},
    {1: "datetime", 3: "empty"},
)


@pytest.mark.parametrize("schema", [SCHEMA, Schema(3)])
def test_survives_strict_json_and_pickle(schema):
    text = json.dumps(schema_to_document(schema), allow_nan=False)
    assert repr(schema_from_document(json.loads(text))) == repr(schema)
    assert pickle.loads(pickle.dumps(schema)) == schema


@pytest.mark.parametrize(
    "damage",
    [
        {"n_features": 0},
        {"n_features": 12.0},
        {"names": ["a"]},
        {"names": ["a"] * len(TEXT)},
        {"names": list(range(len(TEXT)))},
        {"categories": None},
        {"categories": [{"column": 99, "kind": "text", "values": ["a"]}]},
        {"categories": [{"column": 0, "kind": "text", "values": []}]},
        {"categories": [{"column": 0, "kind": "text", "values": ["b", "a"]}]},
        {"categories": [{"column": 0, "kind": "text", "values": [1]}]},
        {"categories": [{"column": 0, "kind": "text", "values": "ab"}]},
        {"categories": [{"column": 0, "kind": "number", "values": ["nan"]}]},
        {"categories": [{"column": 0, "kind": "number", "values": ["x"]}]},
        {"categories": [{"column": 0, "kind": "text", "values": ["a"]}] * 2},
        {"kinds": [{"column": 1, "kind": "colour"}]},
        {"kinds": [{"kind": "empty"}]},
        {"extra": 1},
    ],
)
def test_damage_is_refused(damage):
    with pytest.raises(ValueError, match="damaged"):
        schema_from_document(schema_to_document(SCHEMA) | damage)
