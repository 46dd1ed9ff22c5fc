"""Nothing that `fuseprof run` or `record` does crashes a program or changes what it records."""

import re
import threading

import pytest
import torch

import profiler
from tests.jobs.support import conv_calls, run, script

SERVERS = {
    "a thread each": """
        for _ in range(100):
            thread = threading.Thread(target=serve)
            thread.start()
            thread.join()
        """,
    "a busy pool": """
        with ThreadPoolExecutor(4) as pool:
            for done in [pool.submit(serve) for _ in range(3000)]:
                done.result()
        """,
    "explicit steps": """
        for _ in range(100):
            thread = threading.Thread(target=lambda: (serve(), profiler.step()))
            thread.start()
            thread.join()
        """,
    # The process ends in the middle of a recording.
    "a daemon": """
        def loop():
            while len(recorded) < 3 or torch.autograd._profiler_enabled():
                time.sleep(0.05)
                serve()
                recorded.extend([1] * torch.autograd._profiler_enabled())
            time.sleep(300)  # Even plain Python aborts if it exits during a daemon's op.
        recorded = []
        threading.Thread(target=loop, daemon=True).start()
        while len(recorded) < 3:
            time.sleep(0.01)
        """,
    # The thread ends in the middle of a recording.
    "a short life": """
        def loop():
            recorded = 0
            while (recorded := recorded + torch.autograd._profiler_enabled()) < 4:
                serve()
        thread = threading.Thread(target=loop)
        thread.start()
        thread.join()
        """,
}


@pytest.mark.parametrize("server", SERVERS)
def test_requests_on_other_threads_are_recorded(server):
    head = """
        import profiler, threading
        from concurrent.futures import ThreadPoolExecutor
        net.append(nn.Conv2d(4, 3, 3))
        def serve():
            with torch.no_grad():
                net(torch.randn(4, 3, 32, 32))
        """
    [case] = run(script(head + SERVERS[server]))[0]["cases"]
    assert conv_calls(case) == [("forward", 1)] * 2
    assert all("forward" in step["parts"] for step in case["breakdown"])


COUNTING = """
    import profiler, threading
    from torch.profiler import profile, record_function, schedule
    def step():
        net(torch.randn(2, 3, 8, 8))
    def count(finished):
        print(f"counted {sum(it.name == 'aten::conv2d' for it in finished.events())};")
    def until_ours_records():
        while not torch.autograd._profiler_enabled():
            step()
    def three_steps():
        with profile() as theirs:
            for _ in range(3):
                step()
        count(theirs)
    """


def test_every_cycle_of_the_scripts_own_profiler_is_whole():
    name = script(
        COUNTING
        + """
    cycles = schedule(wait=2, warmup=2, active=10, repeat=4)
    with profile(schedule=cycles, on_trace_ready=count) as theirs:
        for _ in range(100):
            with record_function("a range that is open across its steps"):
                step()
                theirs.step()
    """
    )
    result, output = run(name)
    assert output.count("counted 10;") == output.count("counted") == 4
    assert conv_calls(result["cases"][0]) == [("forward", 1)]


def test_a_profiler_that_leaves_only_short_gaps_has_whole_cycles_too():
    name = script(
        COUNTING
        + """
    with profile(schedule=schedule(wait=3, warmup=1, active=4), on_trace_ready=count) as theirs:
        for _ in range(160):
            step()
            theirs.step()
    """
    )
    result, output = run(name)
    assert output.count("counted 4;") == output.count("counted") == 20
    assert (len(result["breakdown"]), conv_calls(result["cases"][0])) == (5, [("forward", 1)])


def test_a_profiler_that_starts_while_ours_records_gets_its_own_trace():
    name = script(
        COUNTING
        + """
    until_ours_records()
    with record_function("begun in our recording, and ended in theirs") as early:
        with profile() as theirs:
            early.__exit__(None, None, None)
            step(), step(), step()
    count(theirs)

    until_ours_records()
    with profiler.record() as recording:
        step(), step(), step()
    print(f"counted {recording.result.cases[0].convs[0].calls};")

    until_ours_records()
    def without_the_model():
        with profile() as theirs:
            for _ in range(3):
                torch.conv2d(torch.ones(1, 1, 3, 3), torch.ones(1, 1, 1, 1))
        count(theirs)
    thread = threading.Thread(target=without_the_model)
    thread.start()
    thread.join()
    for _ in range(30):
        step()
    three_steps()
    """
    )
    result, output = run(name)
    assert output.count("counted 3;") == output.count("counted") == 4
    assert conv_calls(result["cases"][0]) == [("forward", 1)]


def test_a_profiler_that_is_always_on_is_named_as_the_cause():
    name = script(
        COUNTING
        + """
    with profile() as theirs:
        for _ in range(50):
            step()
    count(theirs)
    """
    )
    result, output = run(name)
    assert all(text in output for text in ("counted 50", "own profiler", "too high"))
    assert result["breakdown"] == []


def test_the_profiler_does_not_stay_on_once_the_loop_is_over():
    name = script("""
        import profiler
        recorded = 0
        while (recorded := recorded + torch.autograd._profiler_enabled()) < 4:
            net(torch.randn(2, 3, 8, 8))
            profiler.step()
        while torch.autograd._profiler_enabled():
            net(torch.randn(2, 3, 8, 8))
            time.sleep(0.01)
        """)
    [case] = run(name)[0]["cases"]
    assert (len(case["breakdown"]), conv_calls(case)) == (3, [("forward", 1)])


def test_a_model_that_is_compiled_after_its_first_calls_is_still_measured():
    name = script("""
        x = torch.randn(2, 3, 8, 8)
        net(x), net(x), net(x)
        compiled = torch.compile(net, backend="eager", fullgraph=True)
        for _ in range(60):
            compiled(x)
        print(f"graphs: {torch._dynamo.utils.counters['stats']['unique_graphs']}")
        """)
    result, output = run(name)
    assert conv_calls(result["cases"][0]) == [("forward", 1)]
    assert "graphs: 1" in output


def test_a_block_survives_steps_on_other_threads_and_inside_the_backward_pass():
    net, x = torch.nn.Conv2d(3, 4, 3), torch.randn(2, 3, 8, 8)
    with profiler.record() as recording:
        for _ in range(30):
            net(x)
            thread = threading.Thread(target=profiler.step)
            thread.start()
            thread.join()
    assert [row.calls for row in recording.result.cases[0].convs] == [1]

    optimiser = torch.optim.SGD([net.weight], 0.1)
    net.weight.register_post_accumulate_grad_hook(lambda _: optimiser.step())
    with profiler.record() as recording:
        for _ in range(30):
            net(x).sum().backward()
    assert [row.calls for row in recording.result.cases[0].convs] == [1, 1]
    assert not torch.autograd._profiler_enabled()


@pytest.mark.gpu
@pytest.mark.parametrize("server", ["a thread each", "a busy pool"])
def test_on_a_gpu_a_request_has_its_own_kernels(server):
    head = """
        import threading
        from concurrent.futures import ThreadPoolExecutor
        net, x = net.cuda().eval(), torch.randn(4, 3, 32, 32).cuda()
        def serve():
            with torch.no_grad():
                net(x)
        """
    [case] = run(script(head + SERVERS[server]))[0]["cases"]
    assert conv_calls(case) == [("forward", 1)]
    assert case["device_time_us"] > 0
    assert {row["calls"] for row in case["kernels"]} == {1}


@pytest.mark.gpu
def test_on_a_gpu_the_scripts_own_profiler_keeps_its_kernels():
    name = script("""
        from torch.profiler import profile
        net, x = net.cuda().eval(), torch.randn(4, 3, 32, 32).cuda()
        def kernels():
            with profile() as theirs:
                for _ in range(3):
                    net(x).sum().item()
            assert "cudaEventRecord" not in " ".join(event.name for event in theirs.events())
            return sum(event.device_type.name == "CUDA" for event in theirs.events())
        while not torch.autograd._profiler_enabled():
            net(x)
        during = kernels()
        while not os.path.exists("o/run.json"):
            net(x)
        print(f"kernels {during} {kernels()}")
        """)
    result, output = run("--out=o", name)
    [(during, after)] = re.findall(r"kernels (\d+) (\d+)", output)
    assert during == after != "0"
    assert result["cases"][0]["device_time_us"] > 0


@pytest.mark.gpu
def test_on_a_gpu_an_optimiser_in_the_backward_pass_and_a_costly_step():
    name = script("""
        net, x = net.cuda(), torch.randn(4, 3, 32, 32).cuda()
        wide, big = nn.Conv2d(64, 64, 15).cuda(), torch.randn(64, 64, 256, 256).cuda()
        for weight in net.parameters():
            own = torch.optim.SGD([weight], 0.01)
            weight.register_post_accumulate_grad_hook(lambda _, own=own: own.step())
        for step in range(1, 10**6):
            for _ in range(0 if step % 25 else 10):
                wide(big)
            net(x).sum().backward()
        """)
    usual, costly = run("--stop", name)[0]["cases"]
    assert conv_calls(usual) == [("backward", 1), ("forward", 1)]
    assert (costly["period"], costly["convs"][0]["calls"]) == (25, 10)
