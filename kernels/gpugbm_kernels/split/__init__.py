"""The search for each node's best split, given its histogram.

    gain.py          leaf weights, the gain of a split, and the scan over a feature's bins
    categorical.py   puts a feature's categories in an order that the same scan can use
    search.py        which features a node may use, and the choice among their best splits
    proposals.py     the choice among ranks that have searched different features

`split.py` and `categorical.py`, in both `cpu/` and `cuda/`, spread the features over threads.
"""
