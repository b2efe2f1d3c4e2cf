"""Each row of the matrix gives one stored fingerprint, with any machine and any library versions.

After adding a row, or changing a model on purpose:  python -m tests.test_stored_fingerprints
"""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.matrix import FEATURES
from tests.training import fit

STORED = Path(__file__).parent / "samples" / "fingerprints.json"


def rounded(rows):
    """The last bit of `np.exp` or `np.sin` depends on the processor, so it must not count."""
    is_double = isinstance(rows, np.ndarray) and rows.dtype == np.float64
    return rows.astype(np.float32).astype(np.float64) if is_double else rows


def fingerprint(feature):
    data = {field: rounded(rows) for field, rows in feature.data().items()}
    return fit(data, task=feature.task, **feature.all_params()).fingerprint


@pytest.mark.parametrize("name", FEATURES)
def test_the_fingerprint_is_the_stored_one(name):
    assert fingerprint(FEATURES[name]) == json.loads(STORED.read_text()).get(name), __doc__


if __name__ == "__main__":
    fingerprints = {name: fingerprint(feature) for name, feature in FEATURES.items()}
    STORED.write_text(json.dumps(fingerprints, indent=1) + "\n")
