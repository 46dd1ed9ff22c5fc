"""Finds the convolution, the module and the graph node that each device event belongs to."""
