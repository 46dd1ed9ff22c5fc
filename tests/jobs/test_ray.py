"""A real Ray cluster of two nodes, on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import (
    cli_json,
    diary,
    diary_scenario,
    environment,
    hung_worker,
    refused,
    started,
)

pytest.importorskip("ray")

LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
CLUSTER = """
import sys
from ray.cluster_utils import Cluster
node = dict(num_cpus=1, num_gpus=0, object_store_memory=80 << 20, node_ip_address="127.0.0.1")
cluster = Cluster(True, head_node_args=node | {"include_dashboard": False})
cluster.add_node(**node)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # short, for its sockets
        # Without this file, Ray asks metadata servers which cloud it is in, statistics or not.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        env = LOOPBACK | {"HOME": home, "RAY_TMPDIR": home}
        with subprocess.Popen(
            [sys.executable, "-c", CLUSTER],
            env=environment(**env),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            address = process.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield f"--ray={address}", env


def test_a_worker_killed_midway_costs_one_case(cluster):
    ray, env = cluster
    Path("hang").touch()
    name = diary_scenario(8, "print('from the node')")
    process = started("scenario", name, "--sweep", "--threads=1", "--out=o", ray, **env)
    _, actor = hung_worker()
    os.kill(actor, signal.SIGKILL)
    _, stderr = process.communicate(timeout=200)
    assert process.returncode == 1, stderr
    assert "Traceback" not in stderr
    cases = json.loads(Path("o/run.json").read_text())["cases"]
    assert [case["status"] for case in cases] == ["ok", "ok", "failed", *["ok"] * 5]
    assert "Ray worker died" in cases[2]["reason"]
    assert len({case["node"] for case in cases}) == 2
    assert "from the node" in Path("o/worker.log").read_text()

    run = cli_json("scenario", "--resume=o", ray, **env)
    assert all(Path("o", case["trace"]).is_file() for case in run["cases"])
    assert diary() == [1, 2, 3, 3, 4, 5, 6, 7, 8]


def test_an_unlike_worker_is_left_out_aloud(cluster):
    ray, env = cluster
    name = diary_scenario(2)
    odd_one_out = f"""
try:
    os.mkdir({str(Path("first").resolve())!r})
except FileExistsError:
    torch.backends.cudnn.benchmark = True
"""
    Path(name).write_text(Path(name).read_text() + odd_one_out)
    stdout, stderr = started("scenario", name, "--sweep", "--format=json", ray, **env).communicate()
    assert "Going on without" in stderr
    assert "cudnn_benchmark is" in stderr
    assert len({case["node"] for case in json.loads(stdout)["cases"]}) == 1


def test_what_the_cluster_cannot_do(cluster):
    ray, env = cluster
    assert "has no GPU" in refused("scenario", "depthwise", "--device=cuda", ray, **env)
    assert "Did you mean 'size'" in refused("scenario", "depthwise", "--set=sise=3", ray, **env)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"--ray=127.0.0.1:{closed.getsockname()[1]}"
        assert "Cannot join" in refused("scenario", "depthwise", address, **env)
    assert list(Path().glob("traces/*")) == []
