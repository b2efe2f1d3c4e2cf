"""From the data that users hold to the bins that trees are grown on.

    partition      some rows as the user holds them     partition.py, per_row.py
    adapter        reads one library's container        adapters.py, columns/
    schema         the columns and their categories     schema.py, infer_schema.py, categories.py
    table          features as floats under a schema    tables/
    shard          one rank's tables, targets, weights  shard.py, meta_info.py, classes.py
    cuts           the boundaries between bins          cuts.py, quantiles.py
    bin layout     where each bin is summed and stored  bin_layout.py
    binned matrix  one rank's rows as bins              binned_matrix.py

A fit takes these steps from top to bottom; see `training/prepare.py`. Prediction has a schema
already, and goes only from an adapter to a table; `few_rows.py` spares single rows both, and
`dict_rows.py` adds the adapter for dicts. Adapters use `array_like.py` and `sparse_matrix.py` to
bring lists and sparse matrices into a standard form.
`stored.py` makes an adapter of a partition's copy in a file (`scratch.py`), for data that exceeds a
worker's memory.

Boosting uses `exact_sums.py`, `selection.py`, `row_hashes.py` and `queries.py` to get results that
do not depend on which rank holds which row. `column_keys.py` finds the columns that a parameter
names, and `orders.py` the order of ordered categories. `arrays.py`, `blocks.py`, `cudf_interop.py`
and `error_messages.py` serve all the steps.
"""
