"""The studies on Dask. Nothing else in the benchmark needs Dask installed."""
