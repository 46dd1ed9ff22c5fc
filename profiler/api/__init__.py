"""The Python API. `profiler` exports it."""
