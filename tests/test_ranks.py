import copy

import pytest
import torch
from synthetic import SMALL, last_weights, read_lines
from torch import nn
from toys import Troubled

import legato
from legato import LegatoError
from legato.distributed import exchange
from legato.distributed.launch import launch

SETTINGS = {"train.steps": 6, "batch.seconds": 8, "precision": "fp32"}


def exchange_beside_ddp(world):
    exchange.BUCKET_BYTES = 1000
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(20, 20) for _ in range(5)))
    ddp = nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    ours = exchange.Exchange(list(model.parameters()), world.ranks, notes=1)
    inputs = torch.randn(2, 4, 20)[world.rank]
    ddp(inputs).square().sum().backward()
    ours.notes.fill_(world.rank + 1)
    ours.arm()
    model(inputs).square().sum().backward()
    left_early = model[-1].weight.grad is None
    ours.finish()
    torch.testing.assert_close(
        ours.gradients, [parameter.grad * world.ranks for parameter in ddp.parameters()]
    )
    return left_early, ours.notes.item()


def test_the_exchange_equals_ddp_and_starts_during_backward():
    assert launch(exchange_beside_ddp, 2) == (True, 3)


@pytest.mark.parametrize(("head", "seconds"), [("ctc", 1.5), ("transducer", 8)])
def test_two_ranks_train_and_score_like_one(store, held_out, tmp_path, head, seconds):
    """At 1.5 s, many updates have a single clip, and so a rank with none."""
    settings = SMALL | {"model.encoder.dropout": 0, "batch.seconds": seconds, "log.every": 1}
    settings |= {"optimizer.name": "sgd", "optimizer.rate": 0.1}
    settings |= {"model.predictor.dropout": 0} if head == "transducer" else {}
    one, two = (
        legato.train(
            f"conformer-{head}-tiny", store, held_out, out=tmp_path / str(n), settings=settings, ranks=n
        )
        for n in (1, 2)
    )
    losses = [[row["loss"] for row in read_lines(tmp_path / name / "metrics.jsonl")] for name in "12"]
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    assert two["valid"] == pytest.approx(one["valid"], rel=1e-4)
    torch.testing.assert_close(
        last_weights(tmp_path / "2"), last_weights(tmp_path / "1"), rtol=1e-3, atol=1e-5
    )
    assert sorted(path.name for path in (tmp_path / "2" / "trace").iterdir()) == [
        "rank-0.jsonl",
        "rank-1.jsonl",
    ]


def test_one_rank_out_of_memory_ends_all_with_one_message(store, tmp_path):
    with pytest.raises(LegatoError, match="ran out of memory at step 3"):
        legato.train(Troubled([2], "memory", rank=1), store, out=tmp_path, settings=SETTINGS, ranks=2)


def test_a_crash_on_one_rank_is_the_error_that_is_shown(store, tmp_path):
    with pytest.raises(RuntimeError, match=r"(?s)Rank 1 failed.*ValueError: injected"):
        legato.train(Troubled([2], "crash", rank=1), store, out=tmp_path, settings=SETTINGS, ranks=2)
