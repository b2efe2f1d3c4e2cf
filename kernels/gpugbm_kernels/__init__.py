"""The kernels of gpugbm: arrays in, arrays out. Private to it.

The modules at this level are compiled for both devices. `cpu` and `cuda` spread them over threads,
and hold what only one kind of hardware needs.
"""
