"""What every rank runs: the loop, its rounds and their trees."""
