"""A run's folder, its resume checks and its logs."""
