"""What CPU kernels assume of their arguments and never check: a table for each family of operators."""
