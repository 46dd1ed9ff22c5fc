"""The ops whose time is that of moving their tensors. The reader keeps their arguments."""

import re
from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple


class Writes(Enum):
    """What an op writes, beside the tensors that are among its arguments."""

    BROADCAST = auto()  # A tensor with the shape that its arguments broadcast to.
    MASK = auto()  # The same, of booleans.
    LIKE_INPUT = auto()  # A tensor as large as the largest argument.
    NOTHING = auto()  # Its output is an argument, is small, or has a size that is not recorded.


class MemoryOp(NamedTuple):
    """How to count an op's bytes."""

    writes: Writes
    arguments: int | None  # TorchScript records its whole stack before this many arguments.


# The reader keeps these ops' arguments too, which tell by how much they enlarge an image.
NEAREST_UPSAMPLING = re.compile(r"aten::_?upsample_nearest(_exact)?\dd")

_OPS = {
    (Writes.BROADCAST, 1): "abs cos erf exp hardsigmoid hardswish log mish neg reciprocal relu "
    "rsqrt sigmoid silu sin sqrt tanh",
    (Writes.BROADCAST, 2): "clamp_max clamp_min div gelu hardsigmoid_backward hardswish_backward "
    "leaky_relu maximum minimum mul pow sigmoid_backward silu_backward tanh_backward",
    (Writes.BROADCAST, 3): "add clamp gelu_backward hardtanh lerp masked_fill sub where "
    "threshold_backward native_dropout native_dropout_backward",
    (Writes.BROADCAST, 4): "addcdiv addcmul elu hardtanh_backward leaky_relu_backward",
    (Writes.MASK, 2): "eq ge gt le lt ne",
    (Writes.LIKE_INPUT, 3): "_softmax _log_softmax",
    (Writes.LIKE_INPUT, 4): "_softmax_backward_data _log_softmax_backward_data _fused_rms_norm",
    (Writes.LIKE_INPUT, 5): "native_layer_norm",
    (Writes.LIKE_INPUT, 8): "cudnn_batch_norm miopen_batch_norm native_batch_norm "
    "native_group_norm miopen_batch_norm_backward native_layer_norm_backward",
    (Writes.LIKE_INPUT, 9): "cudnn_batch_norm_backward",
    (Writes.LIKE_INPUT, 10): "native_batch_norm_backward native_group_norm_backward",
    (Writes.NOTHING, 2): "fill",
    (Writes.NOTHING, 3): "copy",
    (Writes.NOTHING, 4): "mean sum",
    (Writes.NOTHING, 6): "max_pool2d_with_indices",
    (Writes.NOTHING, 7): "avg_pool2d",
    (Writes.NOTHING, 8): "max_pool2d_with_indices_backward avg_pool2d_backward",
}
_BY_NAME = {
    f"aten::{name}": MemoryOp(*form) for form, names in _OPS.items() for name in names.split()
}
# Inductor's kernels have all their buffers as arguments. With these ops, they use only part of one.
_GENERATED = re.compile(
    r"triton_(poi|red|per)_fused(?!.*(index|embedding|gather|scatter|slice|select|split|unbind"
    r"|cat|stack|nll_loss|as_strided|foreach))"
)


@lru_cache(maxsize=4096)
def memory_op(name: str) -> MemoryOp | None:
    """Returns how to count the bytes of the op of this name, if they can be counted."""
    if _GENERATED.match(name):
        return MemoryOp(Writes.NOTHING, None)
    return _BY_NAME.get(name.removesuffix("_"))
