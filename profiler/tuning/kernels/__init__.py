"""Generated kernels: convolutions in Triton that fuse the bias, the add and the activation.

They reach Triton through `language.py`, since torch's CPU builds come without it.
"""
