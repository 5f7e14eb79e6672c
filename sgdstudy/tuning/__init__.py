"""What to use: searches over schedules and batches, each at its best step size."""
