"""The matmul table has one row for each distinct matrix product or fused attention, and pass."""

from collections import Counter, defaultdict
from functools import lru_cache
from itertools import pairwise
from math import prod
from typing import Literal

import msgspec

from profiler.explain.attribution.conv_calls import ConvCall, redispatching_ops
from profiler.explain.attribution.executed_graph import in_backward
from profiler.explain.ops.conv_arguments import read_dtype, read_shape
from profiler.explain.ops.convolution import Shape
from profiler.trace.events import MATMUL_OP, Inputs, Op, Trace


class Matmul(msgspec.Struct, frozen=True, kw_only=True):
    """The operands of a matrix product, or the query, key and value of an attention."""

    kind: Literal["matmul", "attention"]
    pass_: Literal["forward", "backward"] = msgspec.field(name="pass")
    op: str
    operands: tuple[Shape, ...] = ()
    dtype: str | None = None

    def flops_per_call(self) -> int | None:
        """Counts as `torch.utils.flop_counter` does, so a causal mask takes nothing off."""
        if not self.operands:
            return None
        if self.kind == "matmul":
            left, right = self.operands
            return 2 * prod(left) * right[-1]
        query, key, value = self.operands
        scores = 2 * prod(query[:-1]) * key[-2]
        # A backward pass computes the scores again, and then two gradients for each product.
        with_keys, with_values = (3, 2) if self.op.endswith("backward") else (1, 1)
        return scores * (with_keys * key[-1] + with_values * value[-1])


class MatmulRow(Matmul, frozen=True, kw_only=True):
    """One row of the matmul table. `total_us` and `flops` are sums over all calls."""

    calls: int
    total_us: float
    flops: int | None
    tflops: float | None


def matmul_rows(trace: Trace, convs: dict[Op | None, ConvCall]) -> list[MatmulRow]:
    """Groups the calls into rows, the costliest first. Those inside a convolution are left out."""
    wrappers = redispatching_ops(trace)
    owners: dict[Op | None, Op] = {}
    groups: dict[Matmul, list[Op]] = defaultdict(list)
    for op in trace.ops:
        if op.parent in owners:
            owners[op] = owners[op.parent]
        elif op.inputs and MATMUL_OP.fullmatch(op.name) and not (op in convs or op in wrappers):
            owners[op] = op
            groups[_read_matmul(op.name, op.inputs, in_backward(op))].append(op)
    times: Counter[Op] = Counter()
    if not trace.uses_device:
        times.update({op: op.end - op.start for op in owners.values()})
    for event in trace.events:
        if event.op in owners:
            times[owners[event.op]] += event.duration
    lost = {owners.get(launch.op) for launch in trace.launches if launch.lost}

    rows = []
    for matmul, ops in groups.items():
        flops = matmul.flops_per_call()
        whole = [times[op] for op in ops if times[op] and op not in lost]
        rows.append(
            MatmulRow(
                **msgspec.structs.asdict(matmul),
                calls=len(ops),
                total_us=sum(times[op] for op in ops) / 1e3,
                flops=None if flops is None else flops * len(ops),
                tflops=flops * len(whole) / sum(whole) / 1e3 if flops and whole else None,
            )
        )
    return sorted(rows, key=lambda row: -row.total_us)


@lru_cache(maxsize=4096)
def _read_matmul(name: str, inputs: Inputs, backward: bool) -> Matmul:
    arguments, attention = inputs.decode(), "attention" in name
    shapes = [read_shape(argument.dims) or () for argument in arguments]
    first = _find_query(name, shapes) if attention else _find_left_operand(shapes)
    return Matmul(
        kind="attention" if attention else "matmul",
        pass_="backward" if backward else "forward",
        op=name.removeprefix("aten::"),
        operands=() if first is None else tuple(shapes[first : first + (3 if attention else 2)]),
        dtype=None if first is None else read_dtype(arguments[first]),
    )


def _find_query(name: str, shapes: list[Shape]) -> int | None:
    first = 1 if name.endswith("backward") else 0  # The output's gradient comes before it.
    return first if [*map(len, shapes[first : first + 3])] == [4, 4, 4] else None


def _find_left_operand(shapes: list[Shape]) -> int | None:
    """Searches from the end, since TorchScript records its whole stack before the arguments."""
    products = {
        index: (*left[:-1], right[-1])
        for index, (left, right) in enumerate(pairwise(shapes))
        if len(left) == len(right) > 1 and (*left[:-2], left[-1]) == right[:-1]
    }
    if products.get(with_out := len(shapes) - 3) == (shapes[-1] if shapes else ()):
        return with_out
    return max(products, default=None)
