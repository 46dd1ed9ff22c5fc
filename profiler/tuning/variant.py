"""The winner of a search, as one more variant of a run."""

from collections.abc import Callable

import torch

from profiler.measure.messages import Request, Stage
from profiler.runs.records import Environment, Settings
from profiler.tuning.ledger import Ledger
from profiler.tuning.search import tune_workload
from profiler.workload.passes import call_of
from profiler.workload.scenario import Workload
from profiler.workload.variants import Prepared


def prepare_tuned(
    settings: Settings,
    environment: Environment,
    request: Request,
    device: torch.device,
    announce: Callable[[Stage], None],
    workload: Workload,
) -> Prepared:
    ledger = Ledger(announce, request.tries, request.tuning_seconds)
    allow = settings.tuned_variants[request.variant]
    fn, fix = tune_workload(workload, device, environment, ledger, allow, settings.budget)
    fix.record.file = request.fix if fix.source else None
    return Prepared(call_of(fn, workload), fix=fix)
