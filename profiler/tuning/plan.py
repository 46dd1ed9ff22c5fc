"""A plan: which rewrites won for which layers. It is data, with no weights and no code.

docs/formats.md describes its JSON.
"""

from collections.abc import Iterable, Sequence
from math import log, prod
from typing import Annotated, Literal

import msgspec
import torch

from profiler.tuning.layer import Layer
from profiler.tuning.rewrite import Pass, Steps
from profiler.tuning.rewrites import REWRITES
from profiler.version import __version__
from profiler.workload.building import name_of_dtype

FORMAT_VERSION = 1

# `dynamo` gives the model's graphs to our pass, and each of the others needs it.
CallRewrite = Literal["dynamo", "inductor", "cudnn_benchmark", "cuda_graph"]
BlockName = Literal[
    "fold_upsampling", "fold_scale", "channel_statistics", "one_row_images", "activate_first"
]
Sizes = tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
Shapes = tuple[Sizes, ...]
Layouts = tuple[tuple[int, Sizes, Sizes], ...]
NamedSteps = tuple[tuple[str | int, ...], ...]  # Each is a rewrite's name, and its arguments.


class _Record(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Convolution(_Record, frozen=True, kw_only=True):
    """What a convolution is, whatever its input."""

    weight_shape: Sizes
    stride: Sizes
    padding: Sizes
    dilation: Sizes
    groups: int
    transposed: bool

    @classmethod
    def of(cls, layer: Layer) -> "Convolution":
        """Describes a layer's convolution."""
        return cls(
            weight_shape=tuple(layer.weight.shape),
            stride=tuple(layer.stride),
            padding=tuple(layer.padding),
            dilation=tuple(layer.dilation),
            groups=layer.groups,
            transposed=layer.transposed,
        )


class SitePlan(_Record, frozen=True, kw_only=True):
    """The rewrites for one pass of one kind of layer. It has no batch size."""

    convolution: Convolution
    epilogue: tuple[str, ...]
    input_size: Sizes
    dtype: str
    pass_: Pass = msgspec.field(name="pass")
    steps: NamedSteps
    steps_uncompiled: NamedSteps  # Outside a graph, each layer converts its own input and output.
    steps_without_kernels: NamedSteps  # These serve where a generated kernel cannot run.
    is_from_block: bool = False  # The model has no such layer until a block rewrite makes it.

    @classmethod
    def of(
        cls, layer: Layer, pass_: Pass, steps: Steps, uncompiled: Steps, without_kernels: Steps
    ) -> "SitePlan":
        """Returns the record that gives a layer these steps."""
        return cls(
            convolution=Convolution.of(layer),
            epilogue=layer.epilogue_names + layer.neighbour_names,
            input_size=tuple(layer.input_shape[2:]),
            dtype=name_of_dtype(layer.weight.dtype),
            pass_=pass_,
            steps=_named(steps),
            steps_uncompiled=_named(uncompiled),
            steps_without_kernels=_named(without_kernels),
        )


class ExamplePlan(_Record, frozen=True, kw_only=True):
    """What won for one example."""

    input_shapes: Shapes  # These are sorted, so that the order of keywords does not matter.
    call_rewrites: tuple[CallRewrite, ...] = ()
    blocks: tuple[BlockName, ...] = ()  # Each applies to all its blocks in Dynamo's graphs.
    sites: tuple[SitePlan, ...] = ()
    # Where a size is 1, tracing can give an output another layout than eager mode does. Each of
    # these has the output's place among the call's tensors, its shape, and eager mode's strides.
    output_layouts: Layouts = ()
    # This example was not searched by itself, so its calls run under the plan's `any_size`.
    uses_any_size: bool = False

    @property
    def changes_nothing(self) -> bool:
        """Whether the original was the fastest for this example."""
        return not (self.call_rewrites or any(site.steps_uncompiled for site in self.sites))

    @property
    def lower_dtypes(self) -> set[torch.dtype]:
        """The dtypes that `lower_precision` brings in."""
        steps = (step for site in self.sites for step in site.steps)
        return {getattr(torch, str(step[1])) for step in steps if step[0] == "lower_precision"}

    def without_cuda_graph(self) -> "ExamplePlan":
        """Returns the plan for shapes that were no example, which never get a CUDA graph."""
        rewrites = tuple(it for it in self.call_rewrites if it != "cuda_graph")
        return msgspec.structs.replace(self, call_rewrites=rewrites)

    def without_call_rewrites(self) -> "ExamplePlan":
        """Returns the plan that rewrites single layers, with no compiler and no CUDA graph."""
        return msgspec.structs.replace(self, call_rewrites=(), blocks=())

    def site_for(self, layer: Layer, pass_: Pass) -> SitePlan | None:
        """Returns this layer's record, or else the most similar one with the same convolution."""
        own = SitePlan.of(layer, pass_, (), (), ())

        def distance(site: SitePlan) -> tuple[bool, bool, float, bool]:
            sizes = _distance(prod(site.input_size), prod(own.input_size))
            other_size = site.input_size != own.input_size
            return site.dtype != own.dtype, other_size, sizes, site.epilogue != own.epilogue

        same = (it for it in self.sites if (it.convolution, it.pass_) == (own.convolution, pass_))
        return min(same, key=distance, default=None)


class ModuleKind(_Record, frozen=True, kw_only=True):
    """What tells one module of a script from the others."""

    class_name: str
    weights_digest: str  # This is of the shapes of its convolutions' weights.


class Plan(_Record, frozen=True, kw_only=True):
    """What won for each example, and where that was measured."""

    plan_version: int = FORMAT_VERSION
    fuseprof: str = __version__
    torch: str | None = None
    device_name: str | None = None
    training: bool = False
    method: str = "forward"
    examples: Annotated[tuple[ExamplePlan, ...], msgspec.Meta(min_length=1)]
    any_size: ExamplePlan | None = None  # This is for sizes that vary, and has no `input_shapes`.
    # Only a script's plan has these. Each of `others` is the plan for a further module.
    module: ModuleKind | None = None
    others: tuple["Plan", ...] = ()

    @property
    def parts(self) -> tuple["Plan", ...]:
        """The plan for each module by itself."""
        return msgspec.structs.replace(self, others=()), *self.others

    @property
    def changes_nothing(self) -> bool:
        """Whether the original was the fastest for every example, and between them."""
        return all(it.changes_nothing for it in (*self.examples, self.any_size) if it)

    def nearest(self, shapes: Shapes) -> ExamplePlan:
        """Returns what won for inputs of these shapes, or else for the nearest size."""
        size = sum(map(prod, shapes))

        def distance(it: ExamplePlan) -> tuple[bool, float]:
            return it.input_shapes != shapes, _distance(sum(map(prod, it.input_shapes)), size)

        return min(self.examples, key=distance)


def sorted_shapes(shapes: Iterable[Sequence[int]]) -> Shapes:
    """Returns shapes as `ExamplePlan` holds them."""
    return tuple(sorted(map(tuple, shapes)))


def resolve(steps: NamedSteps) -> Steps:
    """Puts each rewrite in the place of its name."""
    return tuple((REWRITES[str(name)], *args) for name, *args in steps)


def _named(steps: Steps) -> NamedSteps:
    return tuple((rewrite.name, *args) for rewrite, *args in steps)


def _distance(a: int, b: int) -> float:
    return abs(log(max(a, 1) / max(b, 1)))
