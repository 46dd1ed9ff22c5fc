"""Hugging Face models from a folder, inputs by name, and methods other than `forward`."""

import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import profiler
from profiler.errors import InputError
from profiler.workload.sources.input_text import Input, parse_inputs
from profiler.workload.sources.model import load_model
from tests.support import cli, cli_json, environment, refused
from tests.tuning.support import is_rewritten, setting_the_clock

QUICK = "--variants=eager", "--max-time=0.01"
NAMES = st.from_regex(r"[a-zA-Z_][a-zA-Z_0-9]{0,6}", fullmatch=True) | st.sampled_from(["x", "xx"])
SHAPES = st.lists(st.integers(1, 999), min_size=1, max_size=4).map(tuple)


@given(st.lists(SHAPES, max_size=2), st.dictionaries(NAMES, SHAPES, max_size=3))
def test_named_inputs_are_read_as_they_are_written(shapes, named):
    inputs = [*map(Input, shapes), *(Input(it, "int64", 9, name) for name, it in named.items())]
    assert parse_inputs(" ".join(map(str, inputs))) == inputs


@pytest.mark.parametrize(
    ("text", "cause"), [("a=1 2", "one shape"), ("a=1 a=2", "twice"), ("a=", "one shape")]
)
def test_a_name_has_one_shape(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_inputs(text)


@pytest.fixture
def whisper():
    from transformers import WhisperConfig, WhisperModel

    sizes = {
        f"{side}coder_{it}": 1 for side in ("en", "de") for it in ("layers", "attention_heads")
    }
    config = WhisperConfig(
        d_model=8, vocab_size=20, pad_token_id=0, max_source_positions=4, **sizes
    )
    (model := WhisperModel(config)).save_pretrained("my model")
    return model


def test_a_model_in_a_folder_is_measured_with_inputs_by_name(whisper):
    inputs = "--input", "decoder_input_ids=1x4:int64:20", "--input", "input_features=1x80x8"
    [case] = cli_json("model", "hf:my model", *inputs, *QUICK)["cases"]
    assert (case["status"], case["params"]["model"]) == ("ok", "hf:my model")
    assert {"encoder.conv1", "encoder.conv2"} <= {row["name"] for row in case["modules"]}


def test_it_has_its_own_weights_and_a_wrong_name_lists_the_right_ones(whisper):
    inputs = parse_inputs("input_features=1x80x8")
    torch.testing.assert_close(
        load_model("hf:my model", inputs).original.state_dict(), whisper.state_dict()
    )
    for text in ("features=1x80x8", ""):
        with pytest.raises(InputError, match=r"input_features, attention_mask, decoder_input_ids"):
            load_model("hf:my model", parse_inputs(text))
    with pytest.raises(InputError, match=r"Did you mean 'forward'"):
        load_model("hf:my model", inputs, "forwards")
    Path("my model/model.safetensors").unlink()
    assert "random weights" in load_model("hf:my model", inputs).notes[0]


def test_a_vision_model_needs_no_input():
    from transformers import ConvNextConfig

    ConvNextConfig(depths=[1], hidden_sizes=[4], num_stages=1, image_size=32).save_pretrained("net")
    assert [*map(str, load_model("hf:net", []).usual_inputs)] == ["pixel_values=1x3x32x32"]


@pytest.mark.parametrize(
    "change",
    [
        {"auto_map": {"AutoModel": "mine.Net", "AutoConfig": "mine.Net"}, "architectures": ["Net"]},
        {"auto_map": {"AutoModel": "mine.Net"}, "architectures": None},
        {"attn_implementation": "someone/kernels"},
        {"_attn_implementation_internal": {"": "someone/kernels"}},
    ],
)
def test_code_that_comes_with_a_model_is_never_run(whisper, change):
    Path("my model/mine.py").write_text("open('ran', 'w')")
    config = Path("my model/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match="runs none from the hub"):
        load_model("hf:my model", parse_inputs("1x80x8"))
    assert not Path("ran").exists()


def test_a_folder_that_is_no_model_is_explained():
    Path("pipe").mkdir()
    assert "has no config.json" in refused("model", "hf:pipe")
    parts = {"unet": ["diffusers", "U"], "scheduler": ["diffusers", "S"], "checker": [None, None]}
    Path("pipe/model_index.json").write_text(json.dumps(parts), "utf-16")
    assert refused("model", "hf:pipe").rstrip().endswith("pipe/unet.")
    assert "There is no folder './other'" in refused("model", "hf:./other")


def test_it_says_what_it_downloads_and_that_is_never_code():
    index = {"weight_map": {"a": "part-1.safetensors", "b": "../part-2.safetensors"}}
    files = {"config.json": "{}", "model.safetensors.index.json": json.dumps(index)}
    files |= dict.fromkeys(["part-1.safetensors", "part-2.safetensors", "mine.py", "a.bin"], "1234")
    commit = "a" * 40

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            listing = {"id": "org/net", "siblings": [{"rfilename": f"vae/{it}"} for it in files]}
            name = self.path.rpartition("/")[2]
            body = (json.dumps(listing) if self.path.startswith("/api") else files[name]).encode()
            self.send_response(200)
            for header in {
                "X-Repo-Commit": commit,
                "ETag": name.encode().hex().ljust(40, "0")[:40],
                "Content-Length": len(body),
            }.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    code = "from profiler.workload.sources.hub_files import model_folder as get\n"
    code += "get('hf:org/net/vae', print), print('again'), get('hf:org/net/vae', print)"
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "NO_PROXY": "127.0.0.1"}
        variables = environment(**hub, no_proxy="127.0.0.1", HF_HUB_CACHE="cache")
        done = subprocess.run(
            [sys.executable, "-c", code], env=variables, capture_output=True, text=True
        )
        server.shutdown()
    fetched = [*files][:4]
    said = [f"org/net/vae/{name} {len(files[name])}" for name in fetched]
    assert done.stdout.splitlines() == [*said, "again"], done.stderr
    assert {it.name for it in Path("cache").glob("*/snapshots/*/vae/*")} == {*fetched}


def test_a_method_is_measured_and_tuned_and_its_plan_goes_to_that_method():
    source = """
import torch
class Codec(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = torch.nn.Conv2d(3, 2, 1), torch.nn.Conv2d(2, 3, 3)
    def decode(self, z, *, Scale):
        return self.up(z) * Scale
"""
    Path("codec.py").write_text(setting_the_clock() + source)
    inputs = "--input", "Scale=1 z=2x2x8x8", "--also", "z=1x2x9x9 Scale=1"
    cli(
        "model",
        "codec.py:Codec",
        "--method=decode",
        *inputs,
        *QUICK,
        "--tune",
        "--budget=2",
        "--out=o",
    )
    assert {row.weight[-1] for row in profiler.load_run("o").cases[0].convs} == {3}
    exec(source, names := {})
    codec = profiler.apply(names["Codec"](), "o/plan.json")
    with torch.no_grad():
        assert is_rewritten(lambda z: codec.decode(z, Scale=torch.ones(1)), torch.ones(1, 2, 9, 9))
