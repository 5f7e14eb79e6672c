"""A run's tables, summary and folder, and sweeps of runs."""
