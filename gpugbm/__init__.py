"""Gradient-boosted trees that come out the same, bit for bit, anywhere."""
