"""Plans as files, `profiler.apply`, the backend, and what a tuned model is."""

import copy
import gc
import inspect
import io
import json
import pickle
import runpy
import subprocess
import sys
import warnings
import weakref
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import profiler
from profiler.torch_compat import jit_script
from profiler.tuning.rewrite import LayerRewrite
from profiler.tuning.runtime.backend import backend
from tests.support import DATA
from tests.tuning.support import (
    TRACED,
    by_name,
    clock,
    is_rewritten,
    ops_run_by,
    plan_for,
    plan_of,
    program_of,
    register,
    sites_in,
    small_net,
)

X = torch.randn(2, 4, 8, 8)
pytestmark = pytest.mark.filterwarnings("error:The tuned")


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def searched():
    with clock(by_name("channels_last", "dynamo")):
        return profiler.tune(small_net(), X)


def written(plan, name="plan.json"):
    Path(name).write_text(json.dumps(plan))
    return name


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


class Vae(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Conv2d(4, 4, 1), small_net()

    def forward(self, x: torch.Tensor, scale: float = 1) -> torch.Tensor:
        return self.decode(self.encoder(x)) * scale

    def decode(self, z):
        return self.decoder(z)


@pytest.mark.parametrize("call_rewrites", [(), TRACED])
@pytest.mark.parametrize("make", [small_net, lambda: nn.Conv2d(4, 4, 3), lambda: Vae().eval()])
def test_apply_changes_a_model_in_place_and_can_be_undone(make, call_rewrites):
    model = make()
    kind, names, expected = type(model), [*vars(model)], model(X)
    path = written(plan_for(model, X, call_rewrites=call_rewrites))
    assert profiler.apply(model, path, X) is model
    assert isinstance(model, kind)
    assert (type(model).__name__, type(model).__module__) == (kind.__name__, kind.__module__)
    assert (names, inspect.signature(make().forward)) == (
        [*vars(model)],
        inspect.signature(model.forward),
    )
    replica = model._replicate_for_data_parallel()
    replica._parameters = model._parameters
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), through_torch_save(model)
    for each in (model, replica, *copies):
        torch.testing.assert_close(each(X), expected, check_stride=True)
        assert is_rewritten(each, X)
    for each in copies:
        next(each.parameters()).zero_()
    assert profiler.apply(model, None) is model
    assert type(model) is kind
    assert torch.equal(model(X), expected)


def test_plans_for_two_methods_apply_to_one_model():
    vae = Vae().eval()
    expected = vae(X)
    profiler.apply(vae, plan_for(vae.decoder, X, method="decode"), X)
    assert is_rewritten(vae.decode, X)
    assert ops_run_by(vae, X)["aten::conv2d"] == 1
    profiler.apply(vae, plan_for(vae.encoder, X))
    for each in (vae, through_torch_save(vae)):
        assert is_rewritten(each, X)
        torch.testing.assert_close(each(X), expected)
    with pytest.raises(profiler.InputError, match="for the method 'decode', which Sequential"):
        profiler.apply(small_net(), plan_for(vae.decoder, X, method="decode"))
    with pytest.raises(profiler.InputError, match="give the module that it belongs to"):
        profiler.apply(vae.decode, None)


@pytest.mark.parametrize("inputs", [(), (X,)])
def test_a_plan_for_one_layer_applies_to_a_whole_model(inputs):
    model = nn.Sequential(small_net(), nn.MaxPool2d(2), small_net(), nn.Conv2d(4, 2, 1)).eval()
    expected = model(X)
    profiler.apply(model, plan_for(small_net()[0], torch.randn(7, 4, 20, 20)), *inputs)
    torch.testing.assert_close(model(X), expected)
    assert [ops_run_by(model, X)[f"aten::{it}"] for it in ("conv2d", "convolution")] == [1, 3]


@pytest.mark.parametrize("inputs", [(), (X,)])
def test_a_plan_for_other_layers_is_refused_and_changes_nothing(inputs):
    model = nn.Conv2d(4, 4, 3, stride=2, groups=4)
    with pytest.raises(
        profiler.InputError, match=r"for other layers.* no layer 4x1x3x3 with stride 1"
    ):
        profiler.apply(model, plan_for(small_net(), X), *inputs)
    assert type(model) is nn.Conv2d


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_forward_that_the_instance_holds_is_tuned_too():
    wrapped, expected = small_net(), small_net()(X)
    inner = wrapped.forward
    wrapped.forward = lambda x: 2 * inner(x) / 2
    for model in (
        wrapped,
        jit_script(small_net()),
        torch.export.export(small_net(), (X,)).module(),
    ):
        profiler.apply(model, plan_for(small_net(), X), X)
        for each in (model, copy.deepcopy(model)):
            torch.testing.assert_close(each(X), expected)
            assert ops_run_by(each, X)["aten::clone"] > ops_run_by(small_net(), X)["aten::clone"]
    outer = wrapped.forward  # This is what accelerate does for mixed precision.
    wrapped.forward = lambda x: outer(x) + 1
    torch.testing.assert_close(wrapped(X), expected + 1)


def _with_step(*step):
    return lambda plan: plan["examples"][0]["sites"][0].update(steps=[[*step]])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda plan: plan.update(plan_version=2), "newer release"),
        (lambda plan: plan.pop("plan_version"), "is not a plan"),
        (lambda plan: plan.update(examples=[]), "damaged.*examples"),
        (lambda plan: plan["examples"][0].update(call_rewrites=["inductor"]), "needs dynamo"),
        (lambda plan: plan["examples"][0].update(site=[]), "damaged.*unknown field"),
        (_with_step("__import__", "os"), "does not know"),
        (_with_step(), "does not know"),
        (_with_step("fold_width"), r"fold_width cannot take \[\]"),
        (_with_step("fold_width", 0), "fold_width cannot take"),
        (_with_step("lower_precision", "load"), "lower_precision cannot take"),
    ],
)
def test_a_plan_that_cannot_be_read_gets_a_clear_error(spoil, message):
    spoil(plan := plan_for(small_net(), X))
    with pytest.raises(profiler.InputError, match=message):
        profiler.apply(small_net(), written(plan))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_as_an_editor_saves_it_is_the_same(searched, encoding):
    searched.save("plan.json")
    Path("edited.json").write_text(Path("plan.json").read_text(), encoding, newline="\r\n")
    profiler.apply(small_net(), "edited.json").save("again.json")
    assert Path("again.json").read_bytes() == Path("plan.json").read_bytes()


def test_any_damage_to_a_plan_gives_an_error_or_the_right_result(searched):
    searched.save("plan.json")
    whole, expected = Path("plan.json").read_bytes().replace(b'"dynamo"', b""), small_net()(X)

    @given(st.integers(0, len(whole) - 1), st.integers(0, 9), st.sampled_from([*b'07-", ]}x']))
    def check(at, lost, byte):
        Path("damaged.json").write_bytes(whole[:at] + bytes([byte]) + whole[at + lost :])
        try:
            tuned = profiler.apply(small_net(), "damaged.json")
        except profiler.InputError:
            return
        torch.testing.assert_close(tuned(X), expected)

    check()
    for path, message in [("missing.json", "No such file"), ("tuned.py", "is Python"), (3, "path")]:
        with pytest.raises(profiler.InputError, match=message):
            profiler.apply(small_net(), path)


def test_a_wrong_rewrite_is_found_before_its_first_use(monkeypatch):
    @LayerRewrite
    def doubled(layer):
        return layer.with_tensors([2 * x for x in layer.tensors])

    steps = ((register(monkeypatch, doubled),),)
    with pytest.warns(UserWarning, match="in a slower way.*relative error"):
        tuned = profiler.apply(small_net(), plan_for(small_net(), X, steps=steps), X)
    assert torch.equal(tuned(X), small_net()(X))


def test_the_python_file_is_short_and_gives_a_copy(searched):
    searched.save("tuned.py")
    assert len(Path("tuned.py").read_text().splitlines()) < 40
    model = small_net()
    fast = runpy.run_path("tuned.py")["apply"](model, X)
    assert (type(model), is_rewritten(fast, X)) == (nn.Sequential, True)
    expected = model(X)
    model[0].weight.zero_()
    torch.testing.assert_close(fast(X), expected)
    with pytest.raises(profiler.InputError, match=r"as \.json or \.py"):
        searched.save("tuned.pt")


def test_the_backend_needs_no_import(searched):
    searched.save("plan.json")
    script = """
import sys, torch
model = torch.nn.Conv2d(4, 4, 3, padding=1, groups=4)
assert "profiler" not in sys.modules
compiled = torch.compile(model, backend="fuseprof", options={"plan": "plan.json"})
with torch.no_grad():
    for size in (8, 9, 10):
        x = torch.randn(2, 4, size, size)
        torch.testing.assert_close(compiled(x), model(x))
print("profiler.tuning.runtime" in sys.modules, "profiler.tuning.search" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "True False\n", done.stderr


@pytest.mark.parametrize("call_rewrites", [(), TRACED])
def test_the_backend_rewrites_at_any_size_with_gradients_or_without(call_rewrites):
    torch.compiler.reset()
    model = Vae().eval()
    plan = written(plan_for(model, X, call_rewrites=call_rewrites))
    compiled = torch.compile(model, backend=backend, options={"plan": plan})
    for x in (X, X[..., :5], X[..., :6]):
        torch.testing.assert_close(compiled(x), model(x))
        assert is_rewritten(compiled, x)
    with torch.enable_grad():
        found = [
            torch.autograd.grad(it(X).sum(), [*model.parameters()]) for it in (compiled, model)
        ]
    torch.testing.assert_close(*found)


def test_the_result_of_tune_is_a_copy_of_the_users_class(searched):
    assert isinstance(searched, profiler.Tuned) and isinstance(searched, nn.Sequential)
    assert repr(searched) == repr(small_net())
    assert searched.gain == searched.report.to_dict()["gain"] == 2
    for each in (copy.deepcopy(searched), through_torch_save(searched)):
        torch.testing.assert_close(each(X), small_net()(X))
        assert (each.gain, type(each).__name__, is_rewritten(each, X)) == (2, "Sequential", True)
    torch.testing.assert_close(searched[:2](X), small_net()[:2](X))


def test_the_models_own_names_win_a_clash():
    class Clashing(nn.Conv2d):
        def __init__(self):
            super().__init__(4, 4, 3)
            self.gain, self.save = nn.Parameter(torch.tensor(3.0)), [1]

        def forward(self, x):
            return self.gain * super().forward(x)[self.save]

    with clock():
        tuned = profiler.tune(model := Clashing(), X)
    assert (tuned.gain.item(), tuned.save, tuned.report.to_dict()["gain"]) == (3, [1], 2)
    torch.testing.assert_close(tuned(X), model(X))
    profiler.Tuned.save(tuned, "plan.json")
    assert is_rewritten(profiler.apply(model, "plan.json"), X)


def test_a_tuned_method_is_live_and_can_be_assigned_back():
    vae = Vae().eval()
    twin = copy.deepcopy(vae)
    with clock():
        vae.decode = fast = profiler.tune(vae.decode, X)
    assert vae.decode is fast and fast.gain and not isinstance(fast, nn.Module)
    assert (vae.state_dict().keys(), str(inspect.signature(fast))) == (
        twin.state_dict().keys(),
        "(z)",
    )
    copies = copy.deepcopy(vae), through_torch_save(vae), through_torch_save(fast).fn.__self__
    for each in (vae, *copies, twin):
        each.decoder[0].weight.data.neg_()
    for each in (vae, *copies):
        torch.testing.assert_close(each(X), twin(X))
        assert is_rewritten(each.decode, X)
    fast.save("plan.json")
    assert is_rewritten(profiler.apply(twin, "plan.json", X).decode, X)


def test_a_hook_that_is_part_of_the_model_serves_the_copy():
    class Features(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.found = small_net(), {}
            self.body[0].register_forward_hook(lambda _, __, y: self.found.update(stem=y))

        def forward(self, x):
            return self.body(x) + self.found["stem"]

    model = Features().eval()
    model(X)
    with clock():
        tuned = profiler.tune(model, X)
    assert tuned.gain
    torch.testing.assert_close(tuned(2 * X), model(2 * X))


def test_a_hook_from_outside_fires_only_on_the_users_calls():
    model, seen = small_net(), []
    model[0].register_forward_hook(lambda _, __, y: seen.append(y))
    with clock():
        tuned = profiler.tune(model, X)
    assert (seen, tuned.report.to_dict()["rewrites"]) == ([], [])
    assert "since a hook of yours" in " ".join(repr(tuned.report).split())
    assert is_rewritten(tuned, X) and len(seen) == 1


def test_the_report_counts_the_calls_that_fell_back(searched):
    tuned = copy.deepcopy(searched)
    with torch.enable_grad(), pytest.warns(UserWarning, match="use torch.no_grad") as caught:
        assert all(tuned(X).requires_grad for _ in range(2))
    torch.vmap(tuned)(X[:, None])
    page = " ".join(repr(tuned.report).split())
    assert len(caught) == 1
    assert "2 calls ran uncompiled, since the call needs gradients" in page
    assert "1 call ran as written" in page


def test_refresh_builds_the_examples_again_and_leaves_no_mark(searched):
    tuned = copy.deepcopy(searched).train()
    before, state = program_of(tuned), copy.deepcopy(tuned.state_dict())
    tuned.refresh()
    assert program_of(tuned) is not before and program_of(tuned).tracer.regions
    torch.testing.assert_close(tuned.state_dict(), state, rtol=0, atol=0)
    tuned.double().refresh()
    torch.testing.assert_close(tuned.eval()(X.double()), small_net().double()(X.double()))


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_tracers_see_the_model_as_it_was_written(searched):
    with pytest.warns(UserWarning, match="does not keep the plan; save a package"):
        exported = torch.export.export(searched, (X,)).module()
    compiled = torch.compile(searched, backend="eager", fullgraph=True)
    for each in (
        exported,
        compiled,
        torch.jit.trace(searched, X),
        torch.fx.symbolic_trace(searched),
    ):
        assert torch.equal(each(X), small_net()(X))


def test_profiling_it_traces_what_is_timed(searched):
    [case] = profiler.profile(searched, X, variants=["eager"], max_time=0.05).cases
    assert not any("batch_norm" in row.name for row in case.kernels)


@pytest.mark.parametrize("kind", ["inference", "training"])
def test_a_module_in_the_first_format_becomes_its_own_class_with_its_plan(kind):
    with pytest.warns(UserWarning, match="`fft` rewrites are not exact"):
        old = torch.load(DATA / f"released/saved_modules/saved_{kind}.pt", weights_only=False)
    x = torch.load(DATA / "released/saved_modules/saved_outputs.pt")["x"]
    assert isinstance(old, nn.Sequential) and "fft" in repr(old.report)
    [site] = sites_in(old[0], x)
    assert program_of(old).plan.site_for(site.layer, "output").input_size == x.shape[2:]
    assert is_rewritten(old, x) == (kind == "training")
    with warnings.catch_warnings(action="error"):
        torch.testing.assert_close(through_torch_save(old).eval()(x), old.eval()(x))


def test_the_changelogs_rename_loads_a_checkpoint_with_an_old_prefix(searched):
    tuned = copy.deepcopy(searched)
    for prefix in ("best.", "original.", "best.original."):
        state = {prefix + key: x + 1 for key, x in small_net().state_dict().items()}
        torch.nn.modules.utils.consume_prefix_in_state_dict_if_present(state, prefix)
        tuned.load_state_dict(state)
    torch.testing.assert_close(tuned[0].weight, small_net()[0].weight + 1)


def test_a_plans_layers_ignore_the_batch_and_prefer_the_nearest_size():
    conv = nn.Conv2d(4, 4, 3)
    layers = [sites_in(conv, torch.randn(1, 4, n, n))[0].layer for n in (8, 64, 50, 9)]
    plan = program_of(profiler.apply(conv, plan_of(layers[:2], [X]))).plan
    assert [plan.site_for(it, "output").input_size[0] for it in layers] == [8, 64, 64, 8]


def test_what_was_built_is_freed_with_the_model_or_its_plan():
    plan = plan_for(small_net(), X, call_rewrites=TRACED)
    first, second = (profiler.apply(small_net(), plan, X) for _ in range(2))
    programs = [weakref.ref(program_of(it)) for it in (first, second)]
    del first
    profiler.apply(second, None)
    gc.collect()
    assert [program() for program in programs] == [None, None]
