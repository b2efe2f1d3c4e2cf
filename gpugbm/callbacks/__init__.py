"""What follows a fit in the process that called it."""
