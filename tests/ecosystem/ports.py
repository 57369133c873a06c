"""Released models, each written again in another style than transformers writes it."""

import math

import torch
import torch.nn.functional as F
from torch import nn


def split(x, width=64):
    return x.unflatten(-1, (-1, width)).transpose(1, 2)


def merge(heads):
    return heads.transpose(1, 2).flatten(2)


class GptBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(768, 768) for _ in range(4))
        self.mlp = nn.Sequential(nn.Linear(768, 3072), nn.GELU("tanh"), nn.Linear(3072, 768))
        self.first, self.second = nn.LayerNorm(768), nn.LayerNorm(768)

    def forward(self, x):
        normed = self.first(x)
        q, k, v = (split(project(normed)) for project in (self.query, self.key, self.value))
        x = x + self.out(merge(F.scaled_dot_product_attention(q, k, v, is_causal=True)))
        return x + self.mlp(self.second(x))


class Gpt(nn.Module):
    """distilgpt2, with three projections for one, and `Linear` for the transposed `Conv1D`."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50257, 768), nn.Parameter(torch.zeros(1, 1024, 768))
        self.blocks, self.norm = nn.Sequential(*(GptBlock() for _ in range(6))), nn.LayerNorm(768)

    def forward(self, ids):
        return self.norm(self.blocks(self.words(ids) + self.places[:, : ids.size(1)])) @ self.words.weight.T


class LlamaBlock(nn.Module):
    def __init__(self, width, heads, key_heads, hidden):
        super().__init__()
        self.heads = heads, key_heads, key_heads
        self.wqkv, self.wo = nn.Linear(width, sum(self.heads) * 64, False), nn.Linear(width, width, False)
        self.w31, self.w2 = nn.Linear(width, 2 * hidden, False), nn.Linear(hidden, width, False)
        self.attention_norm, self.ffn_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)

    def forward(self, x, cos, sin):
        def turn(x):
            a, b = x[..., ::2], x[..., 1::2]
            return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(3)

        q, k, v = split(self.wqkv(self.attention_norm(x))).split(self.heads, 1)
        x = x + self.wo(merge(F.scaled_dot_product_attention(turn(q), turn(k), v, is_causal=True, enable_gqa=True)))
        up, gate = self.w31(self.ffn_norm(x)).chunk(2, -1)
        return x + self.w2(F.silu(gate) * up)


class Llama(nn.Module):
    """SmolLM2, with fused projections, neighbouring rotary pairs, and a head of its own."""

    def __init__(self, words=49152, width=576, heads=9, key_heads=3, hidden=1536, depth=30):
        super().__init__()
        self.tokens, self.norm = nn.Embedding(words, width), nn.RMSNorm(width, 1e-5)
        self.blocks = nn.ModuleList(LlamaBlock(width, heads, key_heads, hidden) for _ in range(depth))
        self.output = nn.Linear(width, words, False)

    def forward(self, ids):
        angles = torch.arange(ids.size(1))[:, None] * 100_000 ** -(torch.arange(32) / 32)
        x = self.tokens(ids)
        for block in self.blocks:
            x = block(x, angles.cos().to(x), angles.sin().to(x))
        return self.output(self.norm(x))


class Bert(nn.Module):
    """bert-base, from torch's own layers, sequence first, with a context of 128 and no head."""

    def __init__(self):
        super().__init__()
        self.words, self.places, self.segments = (nn.Embedding(rows, 768) for rows in (30522, 128, 2))
        self.norm = nn.LayerNorm(768, 1e-12)
        layer = nn.TransformerEncoderLayer(768, 12, 3072, activation="gelu", layer_norm_eps=1e-12)
        self.encoder = nn.TransformerEncoder(layer, 12, enable_nested_tensor=False)

    def forward(self, ids, padding=None):
        x = self.places(torch.arange(len(ids)))[:, None] + self.segments(torch.zeros_like(ids)) + self.words(ids)
        return self.encoder(self.norm(x), src_key_padding_mask=padding)


class T5Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.kv, self.o = nn.Linear(512, 512, False), nn.Linear(512, 1024, False), nn.Linear(512, 512, False)

    def forward(self, x, context, bias=None):
        k, v = split(self.kv(context), 128).chunk(2, -1)  # each head's key beside its value
        return self.o(merge(F.scaled_dot_product_attention(split(self.q(x)), k, v, bias, scale=1.0)))


class T5Block(nn.Module):
    def __init__(self, decodes):
        super().__init__()
        self.attention, self.cross = T5Attention(), T5Attention() if decodes else None
        self.mlp = nn.Sequential(nn.Linear(512, 2048, False), nn.ReLU(), nn.Linear(2048, 512, False))
        self.norms = nn.ModuleList(nn.RMSNorm(512, 1e-6) for _ in range(2 + decodes))

    def forward(self, x, bias, memory):
        normed = self.norms[0](x)
        x = x + self.attention(normed, normed, bias)
        if self.cross:
            x = x + self.cross(self.norms[1](x), memory)
        return x + self.mlp(self.norms[-1](x))


class T5Stack(nn.Module):
    def __init__(self, decodes):
        super().__init__()
        self.decodes, self.table = decodes, nn.Parameter(torch.zeros(8, 32))
        self.blocks, self.norm = nn.ModuleList(T5Block(decodes) for _ in range(6)), nn.RMSNorm(512, 1e-6)

    def bias(self, length):
        back = torch.arange(length)[:, None] - torch.arange(length)
        count = 32 if self.decodes else 16
        distance, exact = back.abs(), count // 2
        far = exact + (torch.log(distance.clamp(min=1) / exact) / math.log(128 / exact) * exact).long()
        bucket = torch.where(distance < exact, distance, far.clamp(max=count - 1))
        if self.decodes:
            return self.table[:, bucket].masked_fill(back < 0, -torch.inf)
        return self.table[:, bucket + count * (back < 0)]

    def forward(self, x, memory=None):
        bias = self.bias(x.size(1))
        for block in self.blocks:
            x = block(x, bias, memory)
        return self.norm(x)


class T5(nn.Module):
    """t5-small, with keys and values packed by head, the bias table transposed, and the logits scaled last."""

    def __init__(self):
        super().__init__()
        self.words, self.encoder, self.decoder = nn.Embedding(32128, 512), T5Stack(False), T5Stack(True)

    def forward(self, source, target):
        hidden = self.decoder(self.words(target), self.encoder(self.words(source)))
        return F.linear(hidden, self.words.weight) * 512**-0.5


def torch_layer(kind, width, hidden, eps):
    return kind(width, width // 64, hidden, 0.0, "gelu", eps, batch_first=True, norm_first=True)


class Vit(nn.Module):
    """ViT-B/16, from torch's own layers."""

    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 768, 16, 16), nn.Parameter(torch.zeros(768))
        self.places, self.norm = nn.Parameter(torch.zeros(197, 768)), nn.LayerNorm(768, 1e-12)
        self.blocks = nn.Sequential(*(torch_layer(nn.TransformerEncoderLayer, 768, 3072, 1e-12) for _ in range(12)))
        self.classes = nn.Linear(768, 1000)

    def forward(self, images):
        x = torch.cat([self.token.expand(len(images), 1, -1), self.patches(images).flatten(2).mT], 1)
        return self.classes(self.norm(self.blocks(x + self.places)[:, 0]))


class WhisperAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.query, self.key = nn.LayerNorm(384), nn.Linear(384, 384), nn.Linear(384, 384, False)
        self.value, self.out = nn.Linear(384, 384), nn.Linear(384, 384)

    def forward(self, x, sound=None, causal=False):
        normed = self.norm(x)
        keys = normed if sound is None else sound
        q, k, v = split(self.query(normed)), split(self.key(keys)), split(self.value(keys))
        return x + self.out(merge(F.scaled_dot_product_attention(q, k, v, is_causal=causal)))


class WhisperBlock(nn.Module):
    def __init__(self, listens):
        super().__init__()
        self.attention, self.cross = WhisperAttention(), WhisperAttention() if listens else None
        self.mlp = nn.Sequential(nn.LayerNorm(384), nn.Linear(384, 1536), nn.GELU(), nn.Linear(1536, 384))

    def forward(self, x, sound=None):
        x = self.attention(x, causal=sound is not None)
        x = self.cross(x, sound) if self.cross else x
        return x + self.mlp(x)


class Whisper(nn.Module):
    """whisper-tiny, with each norm inside its sublayer and its tables as plain parameters."""

    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(80, 384, 3, 1, 1), nn.GELU(), nn.Conv1d(384, 384, 3, 2, 1), nn.GELU())
        self.frames, self.places = (nn.Parameter(torch.zeros(length, 384)) for length in (1500, 448))
        self.ears, self.blocks = (nn.ModuleList(WhisperBlock(each) for _ in range(4)) for each in (False, True))
        self.words, self.sound_norm, self.norm = nn.Embedding(51865, 384), nn.LayerNorm(384), nn.LayerNorm(384)

    def forward(self, mel, ids):
        sound, x = self.front(mel).mT + self.frames, self.words(ids) + self.places[: ids.size(1)]
        for block in self.ears:
            sound = block(sound)
        sound = self.sound_norm(sound)
        for block in self.blocks:
            x = block(x, sound)
        return self.norm(x) @ self.words.weight.T
