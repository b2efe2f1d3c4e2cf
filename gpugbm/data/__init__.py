"""From the data that users hold to the bins that trees are grown on."""
