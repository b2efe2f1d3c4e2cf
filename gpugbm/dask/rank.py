"""What a client of release 0.1.0 loads first on a worker. It learns that versions differ."""

from gpugbm.dask.versions import refuse_old_client

__getattr__ = refuse_old_client
