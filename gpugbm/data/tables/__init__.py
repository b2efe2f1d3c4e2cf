"""Features as floats under a schema, read a block at a time without copying the user's data.

base.py     the `Table` interface, and `ArrayTable` for a dense matrix of numbers
read.py     the entry point, which picks the table for a container
sparse.py   for a sparse matrix
encoded.py  for a frame, or any container with columns to match or categories to encode
subset.py   any of these without its rows of weight zero
binned.py   a binned matrix read back as a table, for when the user's data is gone
"""
