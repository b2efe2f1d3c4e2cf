"""Tries gpugbm on this machine's GPUs, and writes a report. ``make gpu-check`` runs it.

A *check* is a generator of *findings*, each of which is ok, skipped or failed. `__main__.py` lists
the checks, and `runner.py` runs each in a process of its own. Most of them fit a model on GPUs, and
have `comparison.py` compare it with the same fit on the CPU.
"""
