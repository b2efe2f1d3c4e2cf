"""Holds no code. Stored pickles name a module here, so it stays; see `gpugbm/callbacks`."""
