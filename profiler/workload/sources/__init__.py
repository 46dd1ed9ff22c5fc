"""The places that a workload can come from. Each source has its own file."""
