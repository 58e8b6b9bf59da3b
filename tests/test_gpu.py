from contextlib import closing

import pytest
import torch
from synthetic import SMALL, read_lines
from test_devices import conformer
from test_transducer_loss import problem

import legato
from legato.distributed.world import World
from legato.trace.recorder import Recorder
from legato.training.optimizers import OptimizerSettings
from legato.training.precision import Precision, choose_precision
from legato.training.update import Updater

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


def test_the_feed_brings_the_same_batches_as_on_the_cpu(store):
    plan = legato.Plan(store.seconds, batch_seconds=5, speeds=(0.9, 1, 1.1))
    for here, there in zip(legato.Feed(store, plan), legato.Feed(store, plan, device=GPU), strict=True):
        torch.testing.assert_close(there.audio.cpu(), here.audio, rtol=0, atol=1e-3)


def test_the_transducer_loss_equals_the_cpus():
    inputs, rest = problem([(50, 12), (31, 20)], classes=30, width=16)
    losses = (
        legato.transducer_loss(*inputs, *rest),
        legato.transducer_loss(*(x.to(GPU) for x in inputs), *rest).cpu(),
    )
    torch.testing.assert_close(*([loss, *torch.autograd.grad(loss.sum(), inputs)] for loss in losses))


def test_a_transducer_step_never_waits_for_the_gpu(store, tmp_path):
    task, precision = conformer("transducer").to(GPU), Precision(choose_precision("auto", GPU, 0), GPU)
    updater = Updater(task, ["loss"], OptimizerSettings(), precision, World(GPU), seed=0)
    plan = legato.Plan(store.seconds, batch_seconds=5, speeds=(0.9, 1, 1.1))
    first, *updates = legato.Feed(store, plan, device=GPU, columns=task.columns()).updates()
    with closing(Recorder(tmp_path / "trace.jsonl", 0)) as recorder:
        updater(first, 1.0, recorder)
        torch.cuda.set_sync_debug_mode("error")
        try:
            pending = [updater(update, 1.0, recorder) for update in updates]
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert not pending[-1].read().out_of_memory


@pytest.mark.parametrize("head", ["ctc", "transducer"])
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_a_run_learns_resumes_and_loads_on_the_cpu(store, held_out, tmp_path, head, precision):
    for steps in 100, 300:
        settings = SMALL | {"train.steps": steps, "precision": precision}
        summary = legato.train(f"conformer-{head}-tiny", store, held_out, out=tmp_path, settings=settings)
    assert summary["device"] != "CPU"
    assert legato.load(tmp_path, "cpu").evaluate(held_out)["wer"] < 0.2
    assert (
        len(read_lines(tmp_path / "trace" / "rank-0.jsonl")[-1]["spans"][0]) == 3
    )  # with the GPU's own time
