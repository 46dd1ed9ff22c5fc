"""What to run: a scenario, its parameters, and the workload that it builds from them."""
