"""State follows its parameter, through freezing, reordering and resumes."""

import pytest
import torch
from safetensors.torch import load_file
from synthetic import last_weights
from torch import nn
from toys import Gan

import legato
from legato import LegatoError

SETTINGS = {
    "batch.seconds": 12,
    "precision": "fp32",
    "optimizer": {"rate": 0.01, "weight_decay": 0.1, "clip": None},
    "schedule": {"name": "constant", "warmup": 0},
}
POINTS = torch.linspace(-1, 1, 12).view(3, 4)


class Layers(legato.Task):
    """Its loss needs no audio, so PyTorch's own loop can be the oracle."""

    def __init__(self, order="ab", frozen=""):
        super().__init__()
        for name in order:
            torch.manual_seed(ord(name))
            setattr(self, name, nn.Linear(4, 4).requires_grad_(name not in frozen))

    def loss(self):
        return (self.b(self.a(POINTS).tanh()) - 1).square().sum()

    def forward(self, batch):
        return legato.Loss(loss=self.loss() * len(batch))


class Toggling(legato.Callback):
    def __init__(self, changes):
        self.changes = changes

    def on_step(self, run):
        for name, flag in self.changes.get(run.step, {}).items():
            getattr(run.task, name).requires_grad_(flag)


def by_pytorch(task, steps, changes):
    groups = [
        {"params": [task.a.weight, task.b.weight], "weight_decay": 0.1},
        {"params": [task.a.bias, task.b.bias], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, 0.01, (0.9, 0.98))
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        task.loss().backward()
        optimizer.step()
        for name, flag in changes.get(step, {}).items():
            getattr(task, name).requires_grad_(flag)
    return task.state_dict()


def train(task, store, out, steps, changes=None, ranks=1, **more):
    settings = SETTINGS | {"train.steps": steps} | more
    legato.train(task, store, out=out, settings=settings, callbacks=[Toggling(changes or {})], ranks=ranks)
    return last_weights(out)


CHANGES = {2: {"a": True}, 4: {"b": False}, 8: {"b": True}}


@pytest.mark.parametrize(("stops", "ranks"), [([11], 1), ([2, 5, 8, 11], 1), ([6, 11], 2)])
def test_a_callback_freezes_and_unfreezes_as_in_pytorch(store, tmp_path, stops, ranks):
    for steps in stops:
        weights = train(Layers(frozen="a"), store, tmp_path, steps, CHANGES, ranks)
    torch.testing.assert_close(weights, by_pytorch(Layers(frozen="a"), 11, CHANGES))


@pytest.mark.parametrize(
    ("more", "ranks"),
    [
        ({"optimizer.name": "muon", "average.decay": 0.9}, 1),
        ({"optimizer.name": "radam", "precision": "fp16"}, 1),
        ({"sync.mode": "local", "sync.every": 3, "checkpoint.every": 6}, 2),
    ],
)
def test_a_run_that_toggles_resumes_to_the_same_bits(store, tmp_path, more, ranks):
    whole = train(Layers(frozen="a"), store, tmp_path / "whole", 11, CHANGES, ranks, **more)
    for steps in 6, 11:
        resumed = train(Layers(frozen="a"), store, tmp_path / "broken", steps, CHANGES, ranks, **more)
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert not torch.equal(whole["a.weight"], Layers().a.weight)


def test_a_change_after_an_update_that_does_not_count_is_taken_back(store, tmp_path):
    class Short(Layers):
        failed = False

        def forward(self, batch):
            if batch.step == 2 and not self.failed:
                self.failed = True
                raise torch.OutOfMemoryError("injected")
            return super().forward(batch)

    changes = {4: {"b": False}}
    torch.testing.assert_close(train(Short(), store, tmp_path, 7, changes), by_pytorch(Layers(), 7, changes))


def test_freezing_and_unfreezing_between_two_starts(store, tmp_path):
    for steps, frozen in (2, "a"), (4, ""), (8, "b"), (11, ""):
        weights = train(Layers(frozen=frozen), store, tmp_path, steps)
    torch.testing.assert_close(weights, by_pytorch(Layers(frozen="a"), 11, CHANGES))


@pytest.mark.parametrize("more", [{"average.decay": 0.9}, {"optimizer.name": "muon"}])
def test_layers_that_swap_places_keep_their_moments(store, tmp_path, more):
    whole = train(Layers(), store, tmp_path / "whole", 8, **more)
    train(Layers(), store, tmp_path / "swapped", 4, **more)
    torch.testing.assert_close(train(Layers("ba"), store, tmp_path / "swapped", 8, **more), whole)


def test_a_whole_phase_may_rest(store, tmp_path):
    rested = train(Gan(), store, tmp_path, 6, {3: {"generator": False}}, **{"checkpoint.every": 3})
    earlier = load_file(tmp_path / "checkpoints/step-00000003/weights.safetensors")
    assert torch.equal(rested["generator.weight"], earlier["generator.weight"])
    assert not torch.equal(rested["critic.0.weight"], earlier["critic.0.weight"])


def test_a_forward_that_turns_its_critic_off_between_phases_still_trains_it(store, tmp_path):
    class Thrifty(Gan):
        def forward(self, batch):
            self.critic.requires_grad_(batch.phase == "critic")
            return super().forward(batch)

    torch.testing.assert_close(
        train(Thrifty(), store, tmp_path / "a", 6), train(Gan(), store, tmp_path / "b", 6)
    )


def test_freezing_everything_saves_and_says_so(store, tmp_path):
    with pytest.raises(LegatoError, match="no parameters to train"):
        train(Layers(), store, tmp_path, 9, {3: {"a": False, "b": False}})
    assert (tmp_path / "checkpoints/step-00000003").is_dir()


@pytest.mark.parametrize(
    "other",
    [
        {"speeds": (0.9, 1.1)},
        {"use": [False] + [True] * 39},
        {"sources": [0, 1] * 20, "weights": [1, 3]},
        {"extents": range(40), "window_seconds": 20},
    ],
)
def test_a_feed_refuses_the_state_of_another_plan(store, other):
    def feed(**more):
        return legato.Feed(store, legato.Plan(store.seconds, batch_seconds=9, **more))

    feed(**other).load_state_dict(feed(**other).state_dict())
    with pytest.raises(LegatoError, match="another store or plan"):
        feed(**other).load_state_dict(feed().state_dict())


def test_a_feed_takes_the_state_that_the_first_release_saved(store):
    feed = legato.Feed(store, legato.Plan(store.seconds, batch_seconds=9))
    feed.load_state_dict({"step": 2, "plan": legato.files.fingerprint([store.fingerprint, 9.0, 0])})
    assert next(iter(feed)).step == 2
