"""One graph from Dynamo, and the function that a plan makes of it.

Everything is built at the first call, from real inputs. So a search can try many plans on a model
that Dynamo has traced once.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from time import perf_counter
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.fx import GraphModule, map_arg

from profiler.errors import summarise
from profiler.torch_compat import autocast_disabled, convolutions_allow_tf32, is_deterministic
from profiler.torch_compat.dynamo import compile_lock, keeping_error_checks
from profiler.tuning.plan import BlockName, ExamplePlan
from profiler.tuning.rewrite import Pass
from profiler.tuning.runtime.autotuning import may_autotune, with_cudnn_benchmark
from profiler.tuning.runtime.backward_hooks import with_backward_hooks
from profiler.tuning.runtime.blocks import BLOCK_REWRITES, count_blocks, replace_blocks
from profiler.tuning.runtime.choosing import usable_steps
from profiler.tuning.runtime.convolutions import PlannedConvolutions
from profiler.tuning.runtime.cuda_graphs import Graphed
from profiler.tuning.runtime.inference_pass import AtenGraph, RewrittenGraph
from profiler.tuning.runtime.nodes import (
    copy_of_graph,
    example_of,
    example_tensors_of,
    name_of,
    needs_gradient,
)
from profiler.tuning.runtime.parts import compile_in_parts
from profiler.tuning.runtime.recomputing import WrittenGraph
from profiler.tuning.runtime.replayed_weights import ReplayedWeights
from profiler.tuning.runtime.training_pass import compile_step_graph, passes_in
from profiler.tuning.sites import CONVOLUTION_FUNCTIONS, ConvolutionCall

Function = Callable[..., Any]

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Unusable(Exception):
    """A plan cannot run as it is meant to. A search raises this where a tuned model would warn."""


class Setting(Protocol):
    """What a region needs to know about the plan that is running. `Program` provides it."""

    plan: ExamplePlan
    training: bool
    may_capture: bool
    built: dict[object, Function]
    graphed: list[Graphed]
    replayed: list[ReplayedWeights]

    def uncompiled(self, fn: Function, /, *args: Any, **keywords: Any) -> Any:
        """Calls a function with the layers' rewrites alone."""

    def fall_back(self, how: str, why: str) -> None:
        """Notes that a call runs in a slower way than the plan says."""


class Region:
    """Computes a graph under whichever plan `setting` returns."""

    def __init__(self, graph: GraphModule, setting: Callable[[], Setting]) -> None:
        self._graph, self._setting = graph, setting
        # Plans that differ in nothing slow share these. Each key begins with the plan's sites and
        # blocks.
        self.compiled: dict[tuple[object, ...], Any] = {}
        self.compile_s = 0.0
        self._traced: dict[frozenset[BlockName], AtenGraph] = {}  # These are for inference.

    @cached_property
    def blocks(self) -> Counter[BlockName]:
        """How many blocks each block rewrite would replace."""
        return count_blocks(self._graph)

    def aten_graph(self, blocks: Sequence[BlockName] = ()) -> GraphModule | None:
        """Returns the graph as ATen ops, if it has run in inference with these block rewrites."""
        traced = self._traced.get(self._own(blocks))
        return traced.graph if traced else None

    def passes(self, blocks: Sequence[BlockName]) -> list[tuple[ConvolutionCall, Pass]]:
        """Lists the passes of its convolutions in a compiled step with these block rewrites."""
        graph = replace_blocks(copy_of_graph(self._graph), blocks, is_compiled_step=True)
        return [*passes_in(graph)]

    def __call__(self, *inputs: Any) -> Any:
        """Returns the graph's outputs."""
        # Dynamo has no guard for this flag, which is built into the generated kernels.
        setting, key = self._setting(), (self, convolutions_allow_tf32())
        if key not in setting.built:
            with building():
                setting.built[key] = setting.built.get(key) or self._build(setting, inputs)
        return setting.built[key](*inputs)

    def weights_part(self, plan: ExamplePlan) -> Callable[[], object] | None:
        """Returns a call that only prepares this graph's weights, if the plan has it do that."""
        found = self.compiled.get(_inference_key(plan))
        return found.weights_call() if found else None

    def intercepted_calls(self) -> list[ConvolutionCall]:
        """Lists the convolutions of a graph that runs as it is, with each replaced by itself."""
        nodes: Any = [] if self._traced else self._graph.graph.nodes
        return [
            ConvolutionCall.of(
                node.target, *map_arg(node.args, example_of), **map_arg(node.kwargs, example_of)
            )._replace(dtype=example_of(node).dtype)
            for node in nodes
            if node.op == "call_function" and node.target in CONVOLUTION_FUNCTIONS
            if all(type(size) is int for size in example_of(node).shape)
        ]

    def _build(self, setting: Setting, inputs: Sequence[Any]) -> Function:
        uncompiled = partial(setting.uncompiled, self._graph.forward)
        ops = [node for node in self._graph.graph.nodes if node.op != "placeholder"]
        is_step = needs_gradient(self._graph)
        compiles_step = setting.training and "inductor" in setting.plan.call_rewrites
        # A number among the values is a size that varies, or that a tensor holds.
        is_plain = all(type(x) in (Tensor, torch.nn.Parameter) for x in inputs)
        is_plain &= not any(
            isinstance(example_of(node), _SYMBOLS) or name_of(node) == "item" for node in ops
        )
        if not is_plain or (is_step and not compiles_step):
            return uncompiled
        try:
            if is_step:
                compiler = partial(self._compile_step, setting, iter(range(len(ops))))
                return compile_in_parts(copy_of_graph(self._graph), [*inputs], compiler)
            with torch.inference_mode(False), torch.no_grad():
                return self._build_inference(setting, inputs)
        except (torch.AcceleratorError, Unusable, Warning):
            raise
        except Exception as error:
            setting.fall_back("uncompiled", f"tracing failed: {summarise(error)}")
            return uncompiled

    def _own(self, blocks: Sequence[BlockName]) -> frozenset[BlockName]:
        return frozenset(it for it in blocks if self.blocks[it])

    def _trace(self, blocks: frozenset[BlockName], inputs: Sequence[Tensor]) -> AtenGraph:
        source = replace_blocks(copy_of_graph(self._graph), blocks) if blocks else self._graph
        return AtenGraph.of(
            source, inputs, lambda graph: self._setting().built[graph, convolutions_allow_tf32()]
        )

    def _build_inference(self, setting: Setting, inputs: Sequence[Tensor]) -> Function:
        if (blocks := self._own(setting.plan.blocks)) not in self._traced:
            self._traced[blocks] = self._trace(blocks, inputs)
        aten_graph, through_aten = self._traced[blocks]
        fn = self._rewrite(setting, aten_graph)
        device = next((x.device for x in inputs if x.is_cuda), torch.device("cpu"))
        if "cudnn_benchmark" in setting.plan.call_rewrites and may_autotune(device):
            fn = with_cudnn_benchmark(fn, device)
        setting.built[aten_graph, convolutions_allow_tf32()] = fn
        return _graphed(setting, through_aten, self._graph, inputs)

    def _rewrite(self, setting: Setting, aten_graph: GraphModule) -> Function:
        plan, compiles = setting.plan, "inductor" in setting.plan.call_rewrites
        if (key := _inference_key(plan)) not in self.compiled:
            steps_for = partial(usable_steps, plan, pass_=Pass.OUTPUT, in_graph=True)
            with autocast_disabled():  # The graph has its casts already.
                fn = RewrittenGraph(aten_graph, steps_for)
                if compiles:
                    with self._compiling(setting):
                        fn.compile(**inductor_settings())
            self.compiled[key] = fn
        rewritten: Function = self.compiled[key]
        return rewritten

    def _compile_step(
        self, setting: Setting, numbers: Iterator[int], part: GraphModule, examples: list[Tensor]
    ) -> Function:
        key = setting.plan.sites, setting.plan.blocks, next(numbers), convolutions_allow_tf32()
        written = WrittenGraph(part)
        if key not in self.compiled and not written.changes_an_activation:
            convolutions = PlannedConvolutions(setting.plan, in_graph=True)
            with building(), self._compiling(setting):
                graph = replace_blocks(
                    copy_of_graph(part), setting.plan.blocks, is_compiled_step=True
                )
                settings = inductor_settings()
                for name in self._own(setting.plan.blocks):
                    settings.update(BLOCK_REWRITES[name].step_settings)
                fn = compile_step_graph(graph, examples, convolutions, **settings)
                self.compiled[key] = fn
        if key not in self.compiled:
            return partial(setting.uncompiled, part.forward)
        return with_backward_hooks(_graphed(setting, self.compiled[key], part, examples), written)

    @contextmanager
    def _compiling(self, setting: Setting) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        except torch.AcceleratorError:
            raise
        except Exception as error:
            setting.fall_back("without Inductor", f"compiling failed: {summarise(error)}")
        finally:
            self.compile_s += perf_counter() - start


@contextmanager
def building() -> Iterator[None]:
    """Keeps the compilers' settings, warnings and random numbers from the user's program."""
    cards = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with (
        compile_lock(),
        keeping_error_checks(),
        warnings.catch_warnings(),
        torch.random.fork_rng(cards),
    ):
        warnings.filterwarnings("ignore", module="torch")
        yield


def _inference_key(plan: ExamplePlan) -> tuple[object, ...]:
    return plan.sites, plan.blocks, "inductor" in plan.call_rewrites, convolutions_allow_tf32()


def inductor_settings() -> dict[str, object]:
    """The plan brings its own CUDA graphs, and draws the random numbers that eager mode does."""
    fixed = {"freezing": False, "triton.cudagraphs": False, "fallback_random": True}
    return {**fixed, "deterministic": is_deterministic()}


def _graphed(setting: Setting, fn: Function, graph: GraphModule, inputs: Sequence[Any]) -> Function:
    devices = {x.device for x in example_tensors_of([*graph.graph.nodes])}
    if "cuda_graph" not in setting.plan.call_rewrites or all(it.type == "cpu" for it in devices):
        return fn
    # Dynamo names each input after its attribute path, so a buffer's name has `_buffers_` in it.
    names = [str(node.target) for node in graph.graph.find_nodes(op="placeholder")]
    weights = {at for at, name in enumerate(names) if "_buffers_" in name}
    weights |= {at for at, x in enumerate(inputs) if isinstance(x, torch.nn.Parameter)}
    on_miss = partial(setting.fall_back, "without its CUDA graph")
    graphed = Graphed(fn, weights, lambda: setting.may_capture, on_miss)
    if len(devices) > 1 or not inputs:
        graphed.failure = "some of its work is not on the card"
        on_miss(graphed.failure)
    setting.graphed.append(graphed)
    return graphed
