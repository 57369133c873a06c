"""Today's decoder in torch's own operators, on the weights of `impl.modern` by their names."""

import torch
import torch.nn.functional as F


def rotate(x, base=10_000.0):
    """Each pair of features is a complex number, and is multiplied by one of length 1."""
    length, width = x.shape[-2:]
    frequencies = torch.logspace(0, -1, width // 2 + 1, base, dtype=x.dtype)[:-1]
    angles = torch.outer(torch.arange(length, dtype=x.dtype), frequencies)
    turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def attention(x, weights, head_width, window=None, rotary_base=10_000.0, padded=None):
    q, k, v = (
        torch.stack(F.linear(x, weights[f"{name}.weight"]).split(head_width, -1), 1)
        for name in ("query", "key", "value")
    )
    length = x.size(1)
    seen = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - (window or length))
    if padded is not None:
        seen = seen & ~padded[:, None, None] | torch.eye(length, dtype=torch.bool)
    heads = F.scaled_dot_product_attention(rotate(q, rotary_base), rotate(k, rotary_base), v, seen, enable_gqa=True)
    return F.linear(torch.cat(heads.unbind(1), -1), weights["out.weight"])


def swiglu(x, weights):
    gate, up = F.linear(x, weights["gate.weight"]), F.linear(x, weights["up.weight"])
    return F.linear(F.glu(torch.cat([gate * up, gate], -1)), weights["down.weight"])  # glu(a, b) = a * sigmoid(b)


def logits(ids, weights, *, depth, head_width, window=None, rotary_base=10_000.0, norm_eps=1e-5, padded=None, **_):
    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], norm_eps)

    def within(prefix):
        return {name.removeprefix(prefix): weight for name, weight in weights.items() if name.startswith(prefix)}

    x = F.embedding(ids, weights["embedding.weight"])
    for layer in (f"layers.{number}" for number in range(depth)):
        normed = norm(x, f"{layer}.attention_norm")
        x = x + attention(normed, within(f"{layer}.attention."), head_width, window, rotary_base, padded)
        x = x + swiglu(norm(x, f"{layer}.feed_forward_norm"), within(f"{layer}.feed_forward."))
    return F.linear(norm(x, "norm"), weights["head.weight"])


def loss(logits, labels):
    return F.nll_loss(logits.log_softmax(-1)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
