"""A pandas frame with a column of every kind that cuDF holds."""

from decimal import Decimal

import numpy as np
import pandas as pd


def every_kind(n_rows=240):
    """X and y. Text lies between the numbers, and every column has an effect on y."""
    rng = np.random.default_rng(0)

    def draw(n_values):
        return rng.integers(n_values, size=n_rows)

    def with_nulls(values, dtype=None):
        return pd.Series(values, dtype=dtype).mask(rng.random(n_rows) < 0.1)

    times = pd.Timestamp("1969-12-25") + pd.to_timedelta(draw(10**15))
    X = pd.DataFrame(
        {
            "float": with_nulls(rng.normal(size=n_rows)),
            "text": with_nulls(np.array(["ant", "bee", "", "élan"])[draw(4)], "str"),
            "float32": rng.normal(size=n_rows).astype(np.float32),
            "int": draw(50),
            "category": with_nulls(pd.Categorical.from_codes(draw(3), ["z", "y", "x", "unused"])),
            "ids": with_nulls(pd.Categorical(2**60 + draw(3))),
            "nullable": with_nulls(draw(9), "Int16"),
            "bool": draw(2) > 0,
            "boolean": with_nulls(draw(2) > 0, "boolean"),
            "time": with_nulls(times),
            "zoned": with_nulls(times[::-1].as_unit("ms").tz_localize("Asia/Kolkata")),
            "duration": with_nulls(pd.to_timedelta(draw(1000) - 500, "s")),
            "decimal": with_nulls([Decimal(int(cents)) / 100 for cents in draw(10**4)], object),
            "interval": pd.cut(rng.normal(size=n_rows), [-1, 0, 1, 2]),
        }
    )
    ranks = [pd.factorize(column, sort=True)[0] for _, column in X.items()]
    return X, pd.Series(sum(rank / rank.max() for rank in ranks), name="y")
