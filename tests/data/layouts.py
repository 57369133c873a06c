"""Modules that the release of format 2 misread. Baselines of them are stored, so they must not change."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 8


def layer():
    return nn.TransformerEncoderLayer(WIDTH, 2, 12, 0.0, batch_first=True)


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.first, self.last = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 36), nn.Linear(20, WIDTH)

    def forward(self, x):
        *qkv, hidden = self.first(self.norm(x)).split([WIDTH, WIDTH, WIDTH, 12], -1)
        heads = F.scaled_dot_product_attention(*(each.unflatten(-1, (2, 4)).transpose(1, 2) for each in qkv))
        return x + self.last(torch.cat([heads.transpose(1, 2).flatten(2), F.gelu(hidden)], -1))


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.twins = nn.ModuleList([layer(), layer()])

    def forward(self, x):
        x = x + sum(each.self_attn(*[each.norm1(x)] * 3)[0] for each in self.twins)
        return x + sum(each.linear2(each.linear1(each.norm2(x)).relu()) for each in self.twins)


class Waveform(nn.Module):
    def __init__(self):
        super().__init__()
        self.frames, self.layer = nn.Conv1d(1, WIDTH, 6, 4), layer()

    def forward(self, sound):
        return self.layer(self.frames(sound[:, None]).mT)


class BatchNormed(nn.Module):
    def __init__(self, times=1):
        super().__init__()
        self.times, self.layer, self.norm = times, layer(), nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        return self.norm(self.layer(x).mT).mT * self.times
