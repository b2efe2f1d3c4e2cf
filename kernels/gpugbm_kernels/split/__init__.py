"""The search for each node's best split."""
