"""Single columns of any library behind one interface, which gives numbers or codes and levels.

An adapter opens a `Column` for whatever it cannot read in bulk, such as text, times and categories.
Schema inference and `EncodedTable` then read it. Targets and weights are read this way too.

Each library has a module for its dtypes, which hands a column on to a lower one in this list if
that is how its values are stored:

    cudf.py, polars.py, pandas.py
    arrow.py, numpy.py
    objects.py    Python objects, whose kind only their values can tell
    base.py       `Column`, and the classes that all libraries' columns are made of
    times.py      dates, times and durations as seconds

`stored.py` writes any of these to a scratch file, and reads it back as a column.
"""
