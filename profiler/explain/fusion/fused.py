"""The record of ops that ran as one."""

import msgspec


class Fused(msgspec.Struct, frozen=True):
    """Ops that ran as one, and the library or compiler that fused them."""

    ops: str  # An example is "add+relu".
    by: str

    def __str__(self) -> str:
        return f"{self.ops} ({self.by})"
