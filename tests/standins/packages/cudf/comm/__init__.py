"""Sending frames between processes."""
