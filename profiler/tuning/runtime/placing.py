"""Finds the modules that the parts of a script's plan were made for."""

from hashlib import sha256

from torch.nn import Module
from torch.nn.parameter import is_lazy

from profiler.errors import InputError
from profiler.tuning.plan import ModuleKind, Plan


def kind_of(module: Module) -> ModuleKind:
    """Returns what a plan knows a module by. A head for other classes does not change that."""
    shapes = sorted(tuple(x.shape) for x in module.parameters() if not is_lazy(x) and x.dim() > 2)
    digest = sha256(str(shapes).encode()).hexdigest()[:16]
    return ModuleKind(class_name=type(module).__name__, weights_digest=digest)


def part_for(module: Module, plan: Plan, training: bool) -> Plan | None:
    """Returns the part that was made for such a module, if possible in this mode."""
    parts = [it for it in plan.parts if it.module and it.module.class_name == type(module).__name__]
    same = [it for it in parts if it.module == kind_of(module)]
    return min(same, key=lambda it: it.training != training, default=None)


def places_in(model: object, plan: Plan) -> dict[str, Plan]:
    """Returns the plan for each module that gets one, by its path. The model's own is ""."""
    found: dict[str, Plan] = {}
    for path, module in model.named_modules() if plan.module and isinstance(model, Module) else ():
        is_inside = any(not it or path.startswith(f"{it}.") for it in found)
        if not is_inside and (part := part_for(module, plan, module.training)):
            found[path] = part
    if not found and plan.others:
        names = " and ".join(sorted({it.module.class_name for it in plan.parts if it.module}))
        raise InputError(
            f"The plan is for other modules: {type(model).__name__} holds no {names} with those "
            "layers. Give the model that was tuned, or tune this one."
        )
    return found or {"": plan}
