"""`fuseprof run` on real frameworks, and on the processes that a script starts."""

import pytest

from tests.jobs.support import PAUSE, PAUSE_US, conv_calls, run, script, shortest
from tests.support import cli

BOTH_PASSES = [("backward", 1), ("forward", 1)]
TRAINING = """
    def train(rank=0, model=net):
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(60):
            model(torch.randn(8, 3, 32, 32)).sum().backward()
            optimiser.step()
    """


def ranks(result):
    assert all(conv_calls(case) == BOTH_PASSES for case in result["cases"])
    return [case["params"].get("rank") for case in result["cases"]]


@pytest.mark.parametrize("devices", [1, 2])
def test_lightning(devices):
    name = script(
        PAUSE
        + f"""
        import lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = net
            def training_step(self, batch, index):
                return Pause.apply(self.net(batch)).square().mean()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.01)
        quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer = lightning.Trainer(accelerator="cpu", devices={devices}, max_steps=40, **quiet)
        trainer.fit(Model(), torch.utils.data.DataLoader(Data(), 4))
        """
    )
    result, _ = run(name)
    assert ranks(result) == ([None] if devices == 1 else [0, 1])
    for case in result["cases"]:
        assert min(shortest(case, "forward"), shortest(case, "backward")) >= PAUSE_US


def test_accelerate_by_its_name():
    name = script("""
        from accelerate import Accelerator
        accelerator = Accelerator()
        net, optimiser = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 0.01))
        for _ in range(60):
            accelerator.backward(net(torch.randn(4, 3, 32, 32)).square().mean())
            optimiser.step()
        """)
    assert ranks(run("accelerate", "launch", "--cpu", name)[0]) == [None]


@pytest.mark.parametrize(("method", "group"), [("spawn", True), ("fork", False)])
def test_processes_that_the_script_starts_are_ranks(method, group):
    name = script(
        TRAINING
        + f"""
    def main(rank):
        if {group}:
            address = "file://" + os.path.abspath("store")
            torch.distributed.init_process_group("gloo", address, rank=rank, world_size=2)
        train(rank, nn.parallel.DistributedDataParallel(net) if {group} else net)
        if {group}:
            torch.distributed.destroy_process_group()
    if __name__ == "__main__":
        os.environ["PYTHONPATH"] = "its own"
        torch.multiprocessing.start_processes(main, nprocs=2, start_method={method!r})
    """
    )
    assert ranks(run(name)[0]) == [0, 1]


def test_a_rank_that_takes_no_steps_is_not_waited_for():
    name = script(
        TRAINING
        + """
    torch.distributed.init_process_group("gloo")
    while torch.distributed.get_rank() == 1 and not os.path.exists("o/run.json"):
        train()
    torch.distributed.barrier()
    """
    )
    result, _ = run("--out=o", "torchrun", "--standalone", "--nproc-per-node=2", name)
    assert ranks(result) == [1]


def test_a_model_in_a_loaders_worker_or_in_a_helper_is_not_the_loop():
    name = script("""
        import multiprocessing
        encoder = nn.Conv2d(3, 3, 1)
        def encode(batch):
            return encoder(torch.stack(batch)).detach()
        def helper():
            for _ in range(2000):
                encode([torch.randn(3, 8, 8)])
        optimiser = torch.optim.SGD(net.parameters(), 0.1)
        child = multiprocessing.Process(target=helper)
        child.start()
        child.join()
        loader = torch.utils.data.DataLoader(Data(), num_workers=1, collate_fn=encode)
        for _, x in zip(range(60), loader):
            net(x).sum().backward()
            optimiser.step()
        """)
    assert ranks(run(name)[0]) == [None]


def test_a_step_of_generate_is_one_token():
    name = script("""
        from transformers import GPT2Config, GPT2LMHeadModel
        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_head=1, n_embd=8, vocab_size=50)).eval()
        model.generate(torch.ones(1, 4, dtype=torch.long), min_new_tokens=60, max_new_tokens=60)
        """)
    assert run("--out=o", name)[0]["breakdown"]
    assert "A step is one token, and takes" in cli("show", "o").stdout
