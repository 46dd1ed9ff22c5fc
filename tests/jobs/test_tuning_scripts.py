"""`fuseprof run --tune` and `--plan`, on unchanged scripts."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from torch import nn

import profiler
from tests.jobs.support import FUSEPROF, run, script
from tests.support import ROOT, cli, environment, refused
from tests.tuning.support import TRACED, plan_for

# The search's clock lets a plan win, and a step is slow for as long as its model has no plan.
HEAD = f"""
    import json, random, numpy
    from pathlib import Path
    if os.environ.get("SET_CLOCK"):
        sys.path.insert(0, {str(ROOT)!r})
        from tests.tuning import support
        (kept := support.clock()).__enter__()
    def is_tuned(module):
        return "_fuseprof_runners" in vars(type(module))
    def has_verdict():
        file = Path("o/run.json")
        return file.exists() and json.loads(file.read_text())["tuning"]["outcome"] != "pending"
    def pause_unless_tuned(module, seconds=0.04):
        time.sleep(0 if is_tuned(module) or os.environ.get("STEPS") else seconds)
    def steps():
        step = 0
        while step < int(os.environ["STEPS"]) if "STEPS" in os.environ else not has_verdict():
            yield (step := step + 1)
    """
GAN = """
    random.seed(0), numpy.random.seed(0)
    torch.set_default_dtype(torch.float64)
    noise, calls, log = numpy.random.default_rng(0), 0, []
    class Generator(nn.Sequential):
        def forward(self, z, scale):
            global calls
            calls += 1
            noise.random()
            return super().forward(z) * scale
    make = Generator(nn.ConvTranspose2d(2, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.Tanh())
    judge = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 1, 6))
    optimisers = [torch.optim.Adam(it.parameters(), 1e-4, eps=1e-3) for it in (judge, make)]
    loader = torch.utils.data.DataLoader(torch.randn(40, 3, 8, 8), 4, shuffle=True)
    for step, real in zip(steps(), (batch for _ in range(10**6) for batch in loader)):
        fake = make(torch.randn(4, 2, 6, 6), scale=0.5)
        loss = (score := judge(real.requires_grad_()).mean()) - judge(fake.detach()).mean()
        if step % 16 == 0:
            loss = loss + torch.autograd.grad(score, real, create_graph=True)[0].square().sum()
        optimisers[0].zero_grad(), loss.backward(), optimisers[0].step()
        optimisers[1].zero_grad(), judge(fake).mean().backward(), optimisers[1].step()
        drawn = [real.sum().item(), random.random(), numpy.random.rand(), noise.random(), calls]
        log.append([loss.item(), [*drawn, torch.rand(1).item()], is_tuned(make), is_tuned(judge)])
        pause_unless_tuned(judge)
    Path(os.environ["LOG"]).write_text(json.dumps(log))
    torch.save(judge, os.environ["LOG"] + ".pt")
    """


def plain(*command, **variables):
    subprocess.run([sys.executable, *command], env=environment(**variables), check=True)


def assert_same_course(name, other):
    ours, theirs = (json.loads(Path(it).read_text()) for it in (name, other))
    assert [row[1] for row in ours] == [row[1] for row in theirs[: len(ours)]]
    assert [row[0] for row in ours] == pytest.approx([row[0] for row in theirs[: len(ours)]])
    assert all(all(row[2:]) for row in ours[-16:])


@pytest.fixture(scope="module")
def gan(tmp_path_factory):
    """Returns the folder and the page of a GAN's script under --tune."""
    folder = tmp_path_factory.mktemp("gan")
    script(HEAD + GAN, folder / "gan.py")
    done = subprocess.run(
        [*FUSEPROF, "run", "--tune", "--budget=1", "--out=o", "gan.py", "--token", "a secret"],
        cwd=folder,
        env=environment(SET_CLOCK="1", LOG="tuned", COLUMNS="200", OMP_NUM_THREADS="1"),
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stderr
    return folder, done.stdout


def test_a_script_goes_its_own_course_with_the_plan_and_again_with_no_search(gan, monkeypatch):
    monkeypatch.chdir(gan[0])
    steps = len(json.loads(Path("tuned").read_text()))
    plain("gan.py", STEPS=str(steps), LOG="plain")
    assert_same_course("tuned", "plain")
    assert b"profiler" not in Path("tuned.pt").read_bytes()
    assert type(torch.load("tuned.pt", weights_only=False)) is nn.Sequential

    variables = environment(STEPS="60", LOG="planned", OMP_NUM_THREADS="1")
    result, _ = run("--plan=o/plan.json", "gan.py", env=variables)
    assert_same_course("planned", "plain")
    assert [it["name"] for it in result["tuning"]["modules"]] == ["make", "judge"]
    assert (result["tuning"]["outcome"], result["tuned_step_us"]) == ("planned", result["step_us"])


def test_the_page_has_the_step_before_and_after_and_the_ways_to_have_it_again(gan):
    folder, page = gan
    result = profiler.load_run(folder / "o")
    tuning = result.to_dict()["tuning"]
    assert (tuning["before_us"], tuning["after_us"]) == (result.step_us, result.tuned_step_us)
    assert page.index("A step takes") < page.index("The script goes on with the plan.")
    assert "fuseprof run --plan o/plan.json gan.py --token 'a secret'" in page
    assert all(f'profiler.apply({it}, "o/plan.json")' in page for it in ("make", "judge"))
    cli("report", folder / "o", "-o", "page.html")
    shown = cli("show", folder / "o", "--by=tuning", COLUMNS="200").stdout
    for text in (shown, Path("page.html").read_text(), (folder / "o/run.json").read_text()):
        assert ("judge" in text, "channels_last" in text, "a secret" in text) == (True, True, False)


def test_a_scripts_plan_finds_its_modules_inside_any_model(gan):
    plan = gan[0] / "o/plan.json"
    judge = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 1, 6)).double()
    model = nn.Sequential(nn.Conv2d(3, 3, 1).double(), judge)
    x = torch.randn(4, 3, 8, 8, dtype=torch.float64)
    expected = model(x)
    assert profiler.apply(model, plan) is model
    assert [isinstance(it, profiler.Tuned) for it in (model, *model)] == [False, False, True]
    torch.testing.assert_close(model(x), expected)
    assert not isinstance(profiler.apply(model, None)[1], profiler.Tuned)
    assert isinstance(profiler.apply(judge, plan, x), profiler.Tuned)
    with pytest.raises(profiler.InputError, match="is for 1, inside this model"):
        profiler.apply(model, plan, x)
    with pytest.raises(profiler.InputError, match="holds no Generator and Sequential"):
        profiler.apply(model[0], plan)


def test_one_rank_searches_while_no_other_is_in_a_collective_and_all_get_the_plan():
    body = """
    torch.distributed.init_process_group("gloo")
    rank, log, in_search = torch.distributed.get_rank(), [], set()
    class Watched(nn.Sequential):
        def forward(self, x):
            if vars(self) is not vars(inner) and rank == 0:
                Path("searched").open("a").write(str(Path("1 is in a step").exists()))
            return super().forward(x)
    inner = Watched(*net).double()
    model = nn.parallel.DistributedDataParallel(inner)
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    torch.manual_seed(rank)
    for step in range(int(os.environ.get("STEPS", 10**6))):
        (marker := Path(f"{rank} is in a step")).touch()
        torch.distributed.all_reduce(ends := torch.tensor(int(has_verdict())))
        if ends and "STEPS" not in os.environ:
            break
        loss = model(x := torch.randn(4, 3, 8, 8).double()).square().mean()
        optimiser.zero_grad(), loss.backward(), marker.unlink(), optimiser.step()
        log.append([loss.item(), x.sum().item(), is_tuned(inner)])
        pause_unless_tuned(inner)
    Path(f"{os.environ['LOG']}{rank}").write_text(json.dumps(log))
    torch.distributed.destroy_process_group()
    """
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    launch.append(script(HEAD + body))
    result, _ = run(
        "--tune", "--budget=1", "--out=o", *launch, env=environment(SET_CLOCK="1", LOG="tuned")
    )
    assert (result["tuning"]["reason"], result["tuning"]["outcome"]) == (None, "faster")
    assert {*Path("searched").read_text().split("False")} == {""}
    plain(*launch, STEPS=str(len(json.loads(Path("tuned0").read_text()))), LOG="plain")
    for rank in (0, 1):
        assert_same_course(f"tuned{rank}", f"plain{rank}")


ENDINGS = {
    "it waits for its data for": """
        for _, x in zip(steps(), torch.utils.data.DataLoader(Data(0.05))):
            net(x)
        """,
    "its steps call no module with a convolution": """
        net = nn.Linear(3, 3)
        for _ in steps():
            net(torch.ones(3))
        """,
    "net got no plan: the work on a copy of it failed: KeyError: 'only mine' (train.py": """
        class Jealous(nn.Sequential):
            def forward(self, x):
                if vars(self) is not vars(net) and x.max() != 1:
                    raise KeyError("only mine")
                return super().forward(x)
        net = Jealous(*net)
        for _ in steps():
            net(torch.ones(2, 3, 8, 8)).sum().backward()
        """,
    "its step did not get faster": """
        with torch.inference_mode():
            for _ in steps():
                net(torch.ones(2, 3, 8, 8))
                time.sleep(0.05 * is_tuned(net))
        """,
}


@pytest.mark.parametrize("why", ENDINGS, ids=["loader", "no convolution", "failure", "slower"])
def test_a_script_that_gains_nothing_runs_to_its_end_as_written_and_is_told_why(why):
    body = textwrap.indent(textwrap.dedent(ENDINGS[why]), "    ")
    name = script(HEAD + body + "    print(f'tuned at the end: {is_tuned(net)}')")
    variables = environment(SET_CLOCK="1", OMP_NUM_THREADS="1")
    result, output = run("--tune", "--budget=1", "--out=o", name, env=variables)
    assert "tuned at the end: False" in output
    assert result["tuning"]["outcome"] == "as written"
    assert result["tuning"]["reason"].startswith(why)
    page = cli("show", "o", COLUMNS="300").stdout
    assert f"The script was left as written, since {why}" in page
    assert not any(text in page for text in ("profiler.apply", "--plan", "--tune"))


def test_any_plan_serves_a_script_that_has_a_profiler_of_its_own_and_several_threads():
    Path("profiler.py").write_text("NAME = 'its own'")
    conv = nn.Sequential(nn.Conv2d(3, 4, 3))
    plan = plan_for(conv, torch.ones(2, 3, 8, 8), call_rewrites=TRACED, method="decode")
    Path("plan.json").write_text(json.dumps(plan))
    body = """
    import threading
    def serve():
        with torch.inference_mode():
            results.append(net(torch.ones(2, 3, 8, 8)))
    results, _ = [], net.eval()
    for _ in range(40):
        (thread := threading.Thread(target=serve)).start(), thread.join()
    torch.testing.assert_close(results[-1], net[0](torch.ones(2, 3, 8, 8)).relu())
    import profiler
    print(f"{profiler.NAME} graphs: {torch._dynamo.utils.counters['stats']['unique_graphs'] > 0}")
    """
    result, output = run("--plan=plan.json", script(HEAD + body))
    assert (result["tuning"]["outcome"], "its own graphs: True" in output) == ("planned", True)


def test_the_batches_that_were_loaded_during_the_search_do_not_shorten_the_step():
    """With the plan a step could take 45 ms, but its loader needs 72 ms for each batch."""
    body = """
    class Slow(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                time.sleep(0.072)
                yield torch.randn(3, 8, 8)
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())
    optimiser = torch.optim.SGD(net.parameters(), 0.01)
    loader = torch.utils.data.DataLoader(Slow(), num_workers=1, prefetch_factor=16)
    for step, x in zip(steps(), loader):
        optimiser.zero_grad(), net(x).mean().backward(), optimiser.step()
        time.sleep(0.042), pause_unless_tuned(net, 0.06)
    """
    result, _ = run("--tune", "--out=o", script(HEAD + body), env=environment(SET_CLOCK="1"))
    assert result["tuned_step_us"] > 55_000
    assert "for its DataLoader" in " ".join(str(profiler.load_run("o")).split())


@pytest.mark.gpu
@pytest.mark.parametrize("share, depth", [(1.0, 2), (0.02, 24)], ids=["whole", "little memory"])
def test_on_a_gpu_the_search_fits_beside_the_script(share, depth):
    """The pause is far longer than a step's own work, which the plan may well make slower."""
    body = f"""
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction({share})
    layers = [it for _ in range({depth}) for it in (nn.Conv2d(8, 8, 3, padding=1), nn.Tanh())]
    net, batch = nn.Sequential(*layers).cuda(), int(0.012 * total / (24 * 8 * 64 * 64 * 4))
    optimiser, drawn = torch.optim.SGD(net.parameters(), 0.01), []
    for step in steps():
        x = torch.randn(batch, 8, 64, 64, device="cuda")
        optimiser.zero_grad(), net(x).square().mean().backward(), optimiser.step()
        drawn.append(x[0, 0, 0, 0].item())
        pause_unless_tuned(net, 0.4)
    torch.manual_seed(0)
    assert drawn == [torch.randn_like(x)[0, 0, 0, 0].item() for _ in drawn]
    """
    result, _ = run("--tune", "--out=o", script(HEAD + body), env=environment(SET_CLOCK="1"))
    [module] = result["tuning"]["modules"]
    assert result["tuning"]["outcome"] == "faster", result["tuning"]
    assert module["tuning"]["single_layers"] == (share < 1)


def test_bad_options_are_refused_before_the_script_starts():
    name = script("open('started', 'w')")
    Path("plan.json").write_text("{}")
    assert "is not a plan" in refused("run", "--plan=plan.json", name)
    assert "Cannot read none.json" in refused("run", "--plan=none.json", name)
    assert "Leave out one" in refused("run", "--plan=plan.json", "--tune", name)
    assert "Add --tune" in refused("run", "--budget=5", name)
    assert "above 0" in refused("run", "--tune", "--budget=0", name)
    assert not Path("started").exists()
