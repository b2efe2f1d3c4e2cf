"""Features as floats under a schema. `read.py` makes a `Table` of any container."""
