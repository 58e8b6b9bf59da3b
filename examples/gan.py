"""A GAN that restores clipped speech. Each optimizer is a phase, and the phases take turns in every update.

legato train examples/gan.py:Declipper --train train.jsonl --out runs/gan --ranks 2 train.steps=200
"""

import torch
from torch import nn

import legato

FRAME = 64  # samples


class Declipper(legato.Task):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Conv1d(1, 8, 15, padding=7), nn.Tanh(), nn.Conv1d(8, 1, 1))
        self.critic = nn.Sequential(nn.Conv1d(1, 32, FRAME, FRAME), nn.LeakyReLU(), nn.Conv1d(32, 1, 1))

    def phases(self):
        return [
            legato.Phase("critic", list(self.critic.parameters()), ["critic"], {"rate": 0.002}),
            legato.Phase("generator", list(self.generator.parameters()), ["fooling", "error"]),
        ]

    def counts(self, sizes):
        return dict.fromkeys(["critic", "fooling", "error"], (sizes.samples // FRAME).sum())

    def forward(self, batch):
        true = batch.audio[:, None]
        real = (
            torch.arange(true.shape[2] // FRAME, device=true.device) < batch.lengths[:, None, None] // FRAME
        )
        made = self.generator(true.clamp(-0.1, 0.1))
        if batch.phase == "critic":
            mistakes = (self.critic(true) - 1).square() + self.critic(made.detach()).square()
            return legato.Loss(critic=(mistakes * real).sum())
        errors = nn.functional.avg_pool1d((made - true).abs(), FRAME)
        return legato.Loss(
            fooling=((self.critic(made) - 1).square() * real).sum(), error=10 * (errors * real).sum()
        )
