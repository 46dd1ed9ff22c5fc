"""Scripts that measure the targets in docs/benchmarks.md."""
