"""The numerical kernels of gpugbm: arrays in, arrays out. They are private to it.

The algorithms are written once, in the modules at this level and in `split/`, and Numba compiles
them for both devices. `cpu/` and `cuda/` spread that work over threads, under the same file names,
and hold what only one kind of hardware needs. Both devices give the same result, bit for bit.

Start with `device.py`, which lists what a device can do, and `layout.py`, which defines the arrays
that a tree is grown in and the words for them. A tree then passes through:

    gradients.py, survival.py          each row's gradient and hessian are computed
    fixed_point.py                     gradients and hessians become integers
    growth.py                          which nodes are split next, and which histograms they need
    best_first.py                      the order of the splits, if the best leaf is to come first
    cpu/ and cuda/histogram.py         a node's gradients and hessians are summed by bin
    bands.py                           the order in which columns of many bins are summed
    split/                             each node's best split is found
    partition.py                       a node's rows are divided between its children
    refit.py, selection.py             for a quantile loss, the leaves get their rows' quantiles
    eval_rows.py, sums.py              the eval sets go down the tree, and their losses are summed

`caching.py`, `linking.py` and `interrupts.py` adapt Numba's compiler and its cache.

Shapes are written as the names of an array's axes: `float64 [output, row]`.
"""
