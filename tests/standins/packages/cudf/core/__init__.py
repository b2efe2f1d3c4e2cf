"""Columns, and the containers that hold them."""
