"""Applies a plan of rewrites to a module.

The emitted file is made of the definitions here and in `rewrites` that its plan needs. So both
may import only torch, the standard library and each other, and no two may define the same name.
"""
