"""Tuned models of real libraries, and inside the trainers and wrappers that people use."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

import profiler
from profiler.workload.building import tensors_in
from tests.support import ROOT, environment
from tests.tuning.support import by_name, clock, is_rewritten, program_of

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error:The tuned")


def whisper():
    sizes = {"d_model": 8, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "max_source_positions": 12}
    counts = {
        f"{side}_{it}": 1 for side in ("encoder", "decoder") for it in ("layers", "attention_heads")
    }
    config = transformers.WhisperConfig(num_mel_bins=4, **sizes, **counts)
    inputs = {"input_features": torch.randn(1, 4, 24), "decoder_input_ids": torch.tensor([[1, 2]])}
    return transformers.WhisperModel(config), inputs


def mamba():
    config = transformers.MambaConfig(
        vocab_size=9, hidden_size=8, state_size=2, num_hidden_layers=1
    )
    return transformers.MambaModel(config), {"input_ids": torch.tensor([[1, 2, 3, 4, 5]])}


def resnet_config(**more):
    return transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic", **more
    )


def detr():
    sizes = {"d_model": 8, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "num_queries": 2}
    counts = {
        f"{side}_{it}": 1 for side in ("encoder", "decoder") for it in ("layers", "attention_heads")
    }
    config = transformers.DetrConfig(
        backbone_config=resnet_config(out_features=["stage1"]), **sizes, **counts
    )
    return transformers.DetrModel(config), {"pixel_values": torch.randn(1, 3, 16, 16)}


def encodec():
    sizes = {"hidden_size": 4, "num_filters": 2, "codebook_size": 4, "codebook_dim": 4}
    config = transformers.EncodecConfig(
        upsampling_ratios=[2],
        num_lstm_layers=1,
        sampling_rate=400,
        target_bandwidths=[2.0],
        **sizes,
    )
    return transformers.EncodecModel(config), {"input_values": torch.randn(1, 1, 32)}


def segformer():
    lists = {
        "depths": [1],
        "sr_ratios": [2],
        "hidden_sizes": [8],
        "patch_sizes": [7],
        "strides": [4],
    }
    config = transformers.SegformerConfig(
        num_encoder_blocks=1,
        num_attention_heads=[1],
        mlp_ratios=[1],
        decoder_hidden_size=8,
        **lists,
    )
    return transformers.SegformerForSemanticSegmentation(config), {
        "pixel_values": torch.randn(1, 3, 32, 32)
    }


@pytest.mark.parametrize("make", [whisper, mamba, detr, encodec, segformer])
@torch.no_grad()
def test_every_convolution_of_a_real_architecture_is_rewritten(make):
    torch.manual_seed(0)
    model, inputs = make()
    expected = model.eval()(**inputs)  # transformers puts its hooks on in this call.
    # Tracing takes seconds, so only the model with hooks is left the time for it.
    with clock(by_name("channels_last", "each layer", "dynamo")):
        tuned = profiler.tune(model, **inputs, budget=30 if make is segformer else 5.9)
    found = tuned.report.to_dict()
    assert (found["gain"] > 1, found["left_as_written"]) == (True, [])
    assert found["rewrites"] == (["dynamo"] if make is segformer else [])
    result = tuned(**inputs)
    assert type(result) is type(expected) and is_rewritten(lambda: tuned(**inputs))
    torch.testing.assert_close(tensors_in(result), tensors_in(expected), atol=1e-4, rtol=1e-4)
    assert (tuned.report.to_dict()["fallbacks"], program_of(tuned).tracer.compiling_calls) == (
        {},
        0,
    )


@pytest.fixture
def classifiers():
    torch.manual_seed(0)
    model = transformers.ResNetForImageClassification(resnet_config(num_labels=2))
    twin, inputs = copy.deepcopy(model), {"pixel_values": torch.randn(4, 3, 16, 16)}
    with clock():
        tuned = profiler.tune(model, **inputs, labels=torch.tensor([0, 1, 0, 1]), backward=True)
    assert tuned.gain
    return tuned, twin


def test_it_trains_under_trainer_and_is_saved_as_its_own_class(classifiers):
    data = [
        {"pixel_values": torch.randn(3, 16, 16), "labels": n % 2, "unused": 0} for n in range(8)
    ]
    options = {"per_device_train_batch_size": 4, "max_steps": 2, "use_cpu": True, "report_to": []}
    losses = []
    for model, folder in zip(classifiers, "ab", strict=True):
        arguments = transformers.TrainingArguments(
            folder, optim="sgd", learning_rate=0.1, **options
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
        trainer.train()
        trainer.save_model()
        losses.append(trainer.evaluate()["eval_loss"])
    assert losses[0] == pytest.approx(losses[1], 1e-4)
    ours, theirs = map(transformers.AutoModelForImageClassification.from_pretrained, "ab")
    assert ours.config.architectures == theirs.config.architectures
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=1e-4, rtol=1e-4)


def test_a_tuned_lightning_module_trains_as_its_twin_does():
    lightning = pytest.importorskip("lightning")

    class Job(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))

        def forward(self, x):
            return self.net(x)

        def training_step(self, x):
            return self(x).sin().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    job, data = Job(), torch.randn(3, 2, 3, 8, 8)
    twin = copy.deepcopy(job)
    with clock():
        tuned = profiler.tune(job, data[0], backward=True)
    for each in (tuned, twin):
        trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
        trainer.fit(each, torch.utils.data.DataLoader(data, None))
    torch.testing.assert_close(job.state_dict(), twin.state_dict())
    assert is_rewritten(tuned, data[0])


SHARDED = """
import copy, os, sys, warnings, pytest, torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from tests.training.support import compiling_rewrites, twins
from tests.tuning.support import graphs_of, is_rewritten, skip_code_generation

warnings.filterwarnings("error", "The tuned model runs (?!without its CUDA graph)")
rank, device, ranks = int(sys.argv[1]), sys.argv[2], int(sys.argv[3])
store = f"file://{os.getcwd()}/store"
backend = "gloo" if device == "cpu" else "nccl"
torch.distributed.init_process_group(backend, store, rank=rank, world_size=ranks)
mesh = init_device_mesh(device, (ranks,))
skip_code_generation(pytest.MonkeyPatch())
for rewrites in (), compiling_rewrites(device):
    net, tuned, _, x = twins(*rewrites, device=device)
    found = []
    for model in net, tuned:
        fully_shard(model.mix, mesh=mesh)
        assert isinstance(fully_shard(model, mesh=mesh), FSDPModule)
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        torch.manual_seed(0)
        for step in range(3):
            optimiser.zero_grad()
            model(x + rank + step).square().mean().backward()
            optimiser.step()
        found.append([weight.full_tensor() for weight in model.parameters()])
    torch.testing.assert_close(*found)
    assert (rewrites or is_rewritten(tuned, x)) and not graphs_of(tuned)
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("device", "count"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)]
)
def test_it_trains_under_fsdp2(device, count):
    variables = environment(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    variables["PYTHONPATH"] = f"{ROOT}:{variables.get('PYTHONPATH', '')}"
    command = [sys.executable, "-c", SHARDED]
    ranks = [
        subprocess.Popen(
            [*command, str(rank), device, str(count)],
            env=variables,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in range(count)
    ]
    try:
        errors = [rank.communicate(timeout=200)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0] * count, errors[0][-3000:]
