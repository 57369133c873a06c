"""Write a plan out as a file would have it, since names and lines are part of what `check` reads."""

import linecache

import torch
from jinja2 import Template

SOURCE = Template(
    """
import torch
import torch.nn.functional as F
from torch import nn

H, G, E, D = {{ heads }}, {{ key_heads }}, {{ head_width }}, {{ heads * head_width }}
{% set q, k, v, out = projections.split() %}
{% set mask_argument = ", " ~ mask ~ "=None" if mask else "" %}


def turned(t, start):
    angles = torch.arange(start, start + t.size(2))[:, None] * 10_000 ** (-torch.arange(0, E, 2) / E)
    first, second = {{ "t.chunk(2, -1)" if "halves" in positions else "t[..., ::2], t[..., 1::2]" }}
    one = first * angles.cos() {{ "+" if fault == "sine's sign lost" else "-" }} second * angles.sin()
    other = second * angles.cos() + first * angles.sin()
    return {{ "torch.cat([one, other], -1)" if "halves" in positions else "torch.stack([one, other], -1).flatten(-2)" }}


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(D))

    def forward(self, t):
{% if norm == "rms" %}
        return t * torch.rsqrt(t.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain
{% else %}
        variance = t.var(-1, unbiased={{ fault == "sample variance" }}, keepdim=True)
        return (t - t.mean(-1, keepdim=True)) / (variance + 1e-5).sqrt() * self.gain
{% endif %}


def new_norm():
    return {{ "nn.LayerNorm(D)" if norm == "torch" else "Norm()" }}


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
{% if packed %}
        self.{{ q }} = nn.Linear(D, D + 2 * G * E)
{% else %}
        self.{{ q }}, self.{{ k }}, self.{{ v }} = nn.Linear(D, D), nn.Linear(D, G * E), nn.Linear(D, G * E)
{% endif %}
        self.{{ out }} = nn.Linear(D, D)

    def attend(self, t, real, past, gains):
        rows, length, _ = t.shape
{% if packed %}
        parts = self.{{ q }}(t).split([D, G * E, G * E], -1)
{% else %}
        parts = self.{{ q }}(t), self.{{ k }}(t), self.{{ v }}(t)
{% endif %}
{% if fault == "bare split" %}
        q, k, v = (each.reshape(rows, -1, length, E) for each in parts)
{% else %}
        q, k, v = (each.reshape(rows, length, -1, E).transpose(1, 2) for each in parts)
{% endif %}
        start = 0 if past is None else past[0].size(2)
{% if "rotary" in positions %}
        first = {{ 0 if fault == "cache restarts" else "start" }}
        q = turned(q, first)
        k = {{ "k" if fault == "keys not turned" else "turned(k, first)" }}
{% endif %}
        if past is not None:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        present = k, v
        k, v = k.repeat_interleave(H // G, 1), v.repeat_interleave(H // G, 1)
        gap = torch.arange(start, start + length)[:, None] - torch.arange(start + length)
{% if causal and fault != "not causal" %}
        seen = (gap >= {{ -1 if fault == "sees the next word" else 0 }}){{ " & (gap < %d)" % window if window }}
{% else %}
        seen = torch.ones_like(gap, dtype=torch.bool)
{% endif %}
{% if fault != "padding ignored" %}
        if real is not None:
            seen = seen & real[:, None, None, :].bool()
{% endif %}
        scale = {{ 1.0 if fault == "unscaled" else "E**-0.5" }}
{% if product == "fused" %}
        mixed = F.scaled_dot_product_attention(q, k, v, seen, scale=scale)
{% else %}
{% if product == "einsum" %}
        scores = torch.einsum("bhqe,bhke->bhqk", q, k)
{% elif product == "bmm" %}
        scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(rows, H, length, -1)
{% else %}
        scores = q @ k.transpose(-2, -1)
{% endif %}
        weights = (scores * scale).masked_fill(~seen, -1e9).softmax({{ -2 if "softmax" in fault else -1 }})
        mixed = weights @ v
{% endif %}
        mixed = mixed if gains is None else mixed * gains
        merged = mixed{{ ".transpose(1, 2)" if fault != "bare merge" }}.reshape(rows, length, D)
        drops = {{ True if fault == "dropout in eval" else "self.training" }}
        return F.dropout(self.{{ out }}(merged), 0.1, drops), present


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mixer, self.second = new_norm(), Attention(), new_norm()
        self.up, self.down = nn.Linear(D, {{ hidden * (1 + (feed_forward == "swiglu")) }}), nn.Linear({{ hidden }}, D)
{% if extra == "convolution" %}
        self.nearby = nn.Conv1d(D, D, 3, padding=2)
{% endif %}

    def feed(self, t):
{% if feed_forward == "swiglu" %}
        gate, up = self.up(t).chunk(2, -1)
        return self.down(F.silu(gate) * up)
{% else %}
        return self.down({{ "" if fault == "no activation" else "F." ~ feed_forward }}(self.up(t)))
{% endif %}

    def attend(self, t, real, past, gains):
        mixed, present = self.mixer.attend({{ "self.first(t)" if norm_first else "t" }}, real, past, gains)
        t = {{ "mixed" if fault == "no residual" else "t + mixed" }}
        t = {{ "t + self.feed(self.second(t))" if norm_first else "self.second((t := self.first(t)) + self.feed(t))" }}
{% if extra == "convolution" %}
        t = t + self.nearby(t.mT)[..., :-2].mT
{% endif %}
        return t, present


{% set extra_argument = {"gains": ", gains=None", "condition": ", condition=None"}.get(extra, "") %}
{% set gains = "gains" if extra == "gains" else "None" %}
{% if kind == "model" %}
class Top(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding({{ words }}, D), nn.Linear(D, {{ words }})
        self.last = {{ "new_norm()" if norm_first else None }}
{% if fault == "one layer twice" %}
        self.layers = nn.ModuleList([Layer()] * {{ depth }})
{% else %}
        self.layers = nn.ModuleList(Layer() for _ in range({{ depth }}))
{% endif %}
{% if positions == "learned" %}
        self.table = nn.Parameter(torch.randn(48, D))
{% elif positions == "sinusoids" %}
        angles = torch.arange(48)[:, None] * 10_000 ** (-torch.arange(0, D, 2) / D)
        self.register_buffer("table", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))
{% endif %}
{% if extra == "second head" %}
        self.worth = nn.Linear(D, 1)
{% endif %}

{% set of_usage = ", past=None" * cache ~ (", labels=None" if loss else "") %}
    def forward(self, {{ input }}{{ mask_argument }}{{ of_usage }}{{ extra_argument }}):
        t, presents = self.words({{ input }}), []
{% if not cache %}
        past = None
{% endif %}
        start = {{ 0 if fault == "cache restarts" else "0 if past is None else past[0][0].size(2)" }}
{% if fault == "positions by row" %}
        t = t + self.table[: t.size(0), None]
{% elif "rotary" not in positions %}
        t = t + self.table[start : start + t.size(1)]
{% endif %}
{% if extra == "condition" %}
        t = t if condition is None else t + condition[:, None]
{% endif %}
        for number, layer in enumerate(self.layers):
            t, present = layer.attend(t, {{ mask or None }}, past and past[number], {{ gains }})
            presents.append(present)
        t = {{ "self.last(t)" if norm_first else "t" }}
        results = [self.head(t){{ ", self.worth(t).mean()" if extra == "second head" and not loss }}]
{% if loss %}
{% set shift = 2 if fault == "loss shifted twice" else 1 if loss == "inside" else 0 %}
        if labels is not None:
            logits = {{ "self.head(t.detach())" if fault == "loss detached" else "results[0]" }}
            results.append(F.cross_entropy(logits[:, : t.size(1) - {{ shift }}].mT, labels[:, {{ shift }} :]))
{% endif %}
        return (*results{{ "[::-1]" if result_last }},{{ " presents" if cache }})
{% else %}
class Top({{ kind.title() }}):
    def forward(self, {{ input }}{{ mask_argument }}{{ extra_argument }}):
        t = {{ input }}{{ ".transpose(0, 1)" if sequence_first }}
{% if extra == "condition" %}
        t = t if condition is None else t + condition[:, None]
{% endif %}
        t, _ = self.attend(t, {{ mask or None }}, None, {{ gains }})
        t = t{{ ".transpose(0, 1)" if sequence_first }}
        return {{ "(None, t)" if result_last else "t" }}
{% endif %}
""",
    trim_blocks=True,
)


def build(plan):
    text, file = SOURCE.render(vars(plan)), f"generated-{abs(hash(plan))}.py"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    namespace = {"__name__": "generated"}
    exec(compile(text, file, "exec"), namespace)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return namespace["Top"]()
