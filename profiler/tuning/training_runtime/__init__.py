"""Applies a plan to a module that is being trained, on the module's own parameters.

The module's own code always runs, or is traced by Dynamo, so its hooks, buffers and random numbers
behave as before. Only its convolutions are replaced. These modules go whole into emitted files, so
the rules in `runtime/__init__.py` apply to them too.
"""
