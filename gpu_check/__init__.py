"""Tries gpugbm on this machine's GPUs, and writes a report. ``make gpu-check`` runs it."""
