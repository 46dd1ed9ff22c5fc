"""Exported programs, and the AOTInductor packages that are made of them."""

from collections.abc import Callable
from os import PathLike, fspath
from typing import Any

import torch

from profiler.torch_compat.inductor import with_own_passes

# This takes a condition on sizes. A package then refuses the inputs that break it.
require_in_package = torch._check


def lifted_inputs(program: Any) -> tuple[torch.fx.GraphModule, list[torch.Tensor | None]]:
    """Returns an exported program's graph, and its weight or constant for each of its inputs.

    The call's own tensors have None. Its other inputs, which are compiled in, leave the graph.
    """
    graph, held, found = program.graph_module, {**program.state_dict, **program.constants}, []
    nodes = graph.graph.find_nodes(op="placeholder")
    for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True):
        if isinstance(node.meta.get("val"), torch.Tensor):
            found.append(held[spec.target].detach() if spec.target else None)
        else:
            graph.graph.erase_node(node)
    graph.recompile()
    return graph, found


def input_guards(program: Any) -> Callable[..., None]:
    """Returns a function of an exported program's flat inputs, which raises for others.

    An export that traces it gets the same bounds on its sizes.
    """
    guards: Callable[..., None] = program.module()._guards_fn.forward
    return guards


def compile_package(program: Any, file: PathLike[str]) -> None:
    """Writes an AOTInductor package, which refuses inputs that it was not compiled for."""
    from unittest.mock import patch

    from torch._inductor import aoti_compile_and_package
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
    from torch._inductor.virtualized import V

    plain_checks = CppWrapperCpu.generate_input_output_runtime_checks

    def checks(wrapper: Any) -> None:
        """Torch's own are off unless a variable is set, and pass over a stride that varies."""
        write = getattr(wrapper.prefix, "writeline_aot", wrapper.prefix.writeline)
        write('#define getenv(name) "1"')
        plain_checks(wrapper)
        write("#undef getenv")
        write("static void check_more(AtenTensorHandle* handles) {")
        for at, x in enumerate(V.graph.graph_inputs.values()):
            if isinstance(layout := x.maybe_get_layout(), torch._inductor.ir.Layout):
                write(_dense_strides_check(at, V.graph.sizevars, layout))
                write(_least_sizes_check(at, V.graph.sizevars, layout))
        write("}")
        write("#define __check_inputs_outputs(x, y) (__check_inputs_outputs(x, y), check_more(x))")

    settings: dict[str, object] = {
        "freezing": True,
        "layout_optimization": False,  # The plan has chosen the layouts.
        "fallback_random": True,
        "aot_inductor.check_lowerbound": False,  # This would refuse a size of 1.
    }
    with patch.object(CppWrapperCpu, "generate_input_output_runtime_checks", checks):
        aoti_compile_and_package(
            program, package_path=fspath(file), inductor_configs=with_own_passes(settings)
        )


def _least_sizes_check(at: int, sizes: Any, layout: Any) -> str:
    """Returns C++ that raises for a size below any bound but the 2 that tracing always assumes."""
    from torch.utils._sympy.value_ranges import bound_sympy

    bounds = (bound_sympy(size, sizes.shape_env.var_to_range).lower for size in layout.size)
    return " ".join(
        f"if (ConstantHandle(handles[{at}]).sizes()[{axis}] < {least}) "
        f'throw std::runtime_error("size {axis} of input {at} must be at least {least}");'
        for axis, least in enumerate(bounds)
        if least > 2
    )


def _dense_strides_check(at: int, sizes: Any, layout: Any) -> str:
    """Returns C++ that raises unless an input with varying strides has no gaps, in its order."""
    if all(stride.is_number for stride in layout.stride):
        return ""
    hint = getattr(sizes, "optimization_hint", None) or sizes.size_hint
    order = sorted(range(len(layout.stride)), key=lambda axis: hint(layout.stride[axis]))
    return (
        f"{{ ConstantHandle x(handles[{at}]); int64_t step = 1; "
        f"for (int axis : {{{', '.join(map(str, order))}}}) {{ "
        "if (x.sizes()[axis] > 1 && x.strides()[axis] != step) "
        f'throw std::runtime_error("input {at} has other strides than its example: copy it"); '
        "step *= x.sizes()[axis]; } }"
    )


def load_package(file: PathLike[str]) -> Any:
    """Returns a function that calls an AOTInductor package."""
    from torch._inductor import aoti_load_package

    return aoti_load_package(fspath(file))
