"""Tensor parallelism: a process for each rank, on one host or several. Rank 0 schedules and samples."""
