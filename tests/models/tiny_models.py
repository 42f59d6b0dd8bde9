"""Tiny models and data for the evaluation tests, and a reference implementation of KL."""

from functools import cache

import torch
from torch import nn

from tests.models.packed_models import VOCABULARY_SIZE, build_causal_lm, build_seeded

SCORING_IDS = torch.randint(VOCABULARY_SIZE, (8, 32), generator=torch.Generator().manual_seed(1))
CALIBRATION_IDS = torch.randint(VOCABULARY_SIZE, (16, 32), generator=torch.Generator().manual_seed(2))
IMAGES = torch.randn(24, 3, 8, 8, generator=torch.Generator().manual_seed(3))
RECOMMEND_OPTIONS = {"text": SCORING_IDS, "calibration": CALIBRATION_IDS, "compare": [], "progress": False}


@cache
def get_nonuniform_llama():
    """Return a Llama whose layers differ in sensitivity. It is shared, so tests must not modify it."""
    model = build_causal_lm(max_position_embeddings=64)
    with torch.no_grad():
        model.model.norm.weight *= 3
        model.model.layers[0].mlp.down_proj.weight *= 4
        model.model.layers[1].self_attn.o_proj.weight *= 0.3
    return model


class ResidualNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True))
            for _ in "ab"
        )
        self.drop, self.fc = nn.Dropout(), nn.Linear(16, 10)

    def forward(self, x):
        x = self.stem(x).relu_()
        for block in self.blocks:
            x = x + block(x)
        return self.fc(self.drop(x.mean((2, 3)))) * 4


def build_resnet():
    return build_seeded(ResidualNetwork)


@torch.no_grad()
def compute_kl_per_position(original, other, inputs):
    p, q = (getattr(y := model(inputs), "logits", y).double().log_softmax(-1) for model in (original, other))
    return (p.exp() * (p - q)).sum(-1)
