"""Makes a scenario that has no `pass` parameter measure a training step."""

import dataclasses
from typing import Any, Literal

import torch

from profiler.workload.building import resident_tensors, tensors_in
from profiler.workload.loaded_scenario import LoadedScenario
from profiler.workload.parameters import parameters
from profiler.workload.scenario import Workload


def with_backward(loaded: LoadedScenario) -> LoadedScenario:
    """Adds `pass`, so that these cases are never taken for those of inference."""
    scenario = loaded.scenario
    base: Any = scenario.params
    step = dataclasses.field(default="forward_backward")
    params = dataclasses.make_dataclass(
        "Params",
        [("pass_", Literal["forward_backward"], step)],
        bases=(base,),
        frozen=base.__dataclass_params__.frozen,
    )

    def for_training(build: Any) -> Any:
        return build and (lambda p, device: _as_training_step(build(p, device)))

    variants = {
        name: dataclasses.replace(variant, build=for_training(variant.build))
        for name, variant in scenario.variants.items()
    }
    scenario = dataclasses.replace(
        scenario, params=params, build=for_training(scenario.build), variants=variants
    )
    return dataclasses.replace(loaded, scenario=scenario, parameters=parameters(scenario))


def _as_training_step(workload: Any) -> Any:
    """If nothing needs a gradient, the inputs and the parameters get one."""
    if not isinstance(workload, Workload):  # The caller reports this.
        return workload
    if not any(tensor.requires_grad for tensor in resident_tensors(workload)):
        weights = workload.fn.parameters() if isinstance(workload.fn, torch.nn.Module) else ()
        for tensor in (*tensors_in(workload.inputs), *weights):
            tensor.requires_grad_(tensor.is_floating_point())
    return dataclasses.replace(workload, pass_="forward_backward")
