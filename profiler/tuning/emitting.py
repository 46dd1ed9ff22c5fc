"""Writes the winning plans as one Python file that needs only torch."""

import json
import re
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import torch

from profiler.runs.records import Environment
from profiler.runs.tuning import Tuning
from profiler.tuning.bundling import bundle
from profiler.tuning.candidates import rewrites_in
from profiler.tuning.runtime.drop_in import apply_plans
from profiler.tuning.runtime.plan import Plan
from profiler.tuning.runtime.rewrite import Step
from profiler.tuning.training_runtime.trainable import apply_training_plans
from profiler.views import units

_APPLY = '''\
def apply(module, /, *inputs, **keywords):
    """{docstring}"""
    plans = [{plans}
    ]
    return {call}


# The rest of this file is fuseprof's own code for finding the layers and rewriting them.'''

_PLAN = """
        Plan(
            input_shapes={shapes},
{layers}
            call_rewrites=[{call_rewrites}],
            tolerance={tolerance:.2g},
        ),"""


class _Purpose(NamedTuple):
    """What differs between a file for inference and one for training."""

    module: str
    call: str
    docstring: str
    example: str
    use: str


_INFERENCE = _Purpose(
    apply_plans.__module__,
    "apply_plans(module, inputs, keywords, plans)",
    "Returns a tuned copy of the module, which is ready for calls like this one.",
    "fast = apply(module.eval(), x)\n    y = fast(x)",
    "For inference only. `apply` checks its result against the module. That result has the "
    "module's state dict, attributes and methods, and it follows changes to its weights; call "
    "`refresh()` after a write through `.data`. Another shape is prepared on its first call.",
)
_TRAINING = _Purpose(
    apply_training_plans.__module__,
    "apply_training_plans(module, plans, inputs, keywords)",
    "Returns a stand-in that trains the module's own parameters, ready for calls like this.",
    "fast = apply(module, x)\n    loss_of(fast(x)).backward()",
    "For training. The result is no copy: it has the module's own parameters and buffers, so keep "
    "your optimiser. Each rewritten pass is checked against float64 before its first use, and "
    "`apply` compares a compiled step with the module's own. Call it under your autocast, if you "
    "use one. In eval mode or without gradients, the module runs as it was written.",
)
_CACHE = (
    "The first start compiles. Later ones use Inductor's cache, so point TORCHINDUCTOR_CACHE_DIR "
    "at a folder that is kept between starts."
)
_KERNELS = (
    "Its kernels need Triton, which comes with torch's CUDA builds for Linux. Where they cannot "
    "run, it warns and uses `layers_without_kernels`."
)


def emit(
    records: Sequence[Tuning],
    plans: Sequence[Plan],
    environment: Environment,
    autocast: torch.dtype | None,
) -> str:
    """Returns the file's source: what was measured, the plans, and the code that applies them."""
    tables = [table for plan in plans for table in (plan.layers, plan.layers_without_kernels)]
    steps = [step for table in tables for each in table.values() for step in each]
    call_rewrites = [rewrite for plan in plans for rewrite in plan.call_rewrites]
    functions = [it.transform for it in rewrites_in(steps)] + [it.transform for it in call_rewrites]
    purpose = _TRAINING if records[0].training else _INFERENCE
    library = bundle([purpose.module, *(fn.__module__ for fn in functions)])
    paragraphs = [_setup(environment, autocast), *map(_measured, records), purpose.use]
    if any(rewrite.compiles for rewrite in call_rewrites):
        paragraphs.append(_CACHE)
    if any(plan.has_generated_kernels for plan in plans):
        paragraphs.append(_KERNELS)
    # Quotes and backslashes are removed, so that no name can end the docstring.
    text = "\n\n".join(
        textwrap.fill(re.sub(r'["\\]', "", units.printable(each)), 100) for each in paragraphs
    )
    gain = next(record.gain for record in records if not record.kept_original)
    header = (
        f'"""Rewrites that made a call {gain:.2f}× as fast, from fuseprof {environment.fuseprof}. '
        f"This file needs only torch.\n\n    {purpose.example}\n\n"
        f'{text}\n"""'
    )
    apply = _APPLY.format(plans="".join(map(_plan_source, plans)), **purpose._asdict())
    return f"{header}\n\n\n{apply}\n\n{library}"


def _plan_source(plan: Plan) -> str:
    def entry(key: str, steps: Sequence[Step]) -> str:
        lines = "".join(f"\n{' ' * 20}{_step_source(step)}," for step in steps)
        return f"\n{' ' * 16}{json.dumps(key)}: [{lines and lines + chr(10) + ' ' * 16}],"

    def table(field: str) -> str:
        entries = "".join(entry(key, steps) for key, steps in getattr(plan, field).items())
        return f"{' ' * 12}{field}={{{entries}\n{' ' * 12}}},"

    fields = ["layers", "layers_without_kernels"] if plan.has_generated_kernels else ["layers"]
    return _PLAN.format(
        shapes=[tuple(shape) for shape in plan.input_shapes],
        layers="\n".join(map(table, fields)),
        call_rewrites=", ".join(rewrite.name for rewrite in plan.call_rewrites),
        tolerance=plan.tolerance,
    )


def _step_source(step: Step) -> str:
    rewrite, *args = step
    if not args:
        return f"({rewrite.name},)"
    return f"({rewrite.name}, {', '.join(map(json.dumps, args))})"


def _setup(env: Environment, autocast: torch.dtype | None) -> str:
    if env.on_gpu:
        setup = f"CUDA {env.cuda}, cuDNN {env.cudnn}, TF32 {'on' if env.tf32 else 'off'}"
    else:
        setup = f"{env.threads} threads"
    if autocast:
        setup += f", under autocast to {autocast}"
    return f"Measured on {env.device_name or env.device} (torch {env.torch}, {setup})."


def _measured(record: Tuning) -> str:
    if record.kept_original:
        return f"With inputs {record.inputs}, the original is kept."
    text = (
        f"With inputs {record.inputs}, {units.duration(record.original_us)} became "
        f"{units.duration(record.tuned_us)}, with a relative error of {record.relative_error:.1g}."
    )
    if record.allow:
        text += f" Layers may run in {record.allow}."
    if any(layer.moved_to_tf32 for layer in record.layers):
        text += " Some layers moved onto TF32."
    return text
