"""Each part as a plain formula on one row, sharing no code with the catalogue.

`w` holds the part's weights by name, and a keyword argument replaces one term of the formula.
"""

import torch
import torch.nn.functional as F


def rms(x, gain=None):
    normed = F.rms_norm(x, x.shape[-1:], eps=1e-6)
    return normed if gain is None else normed * gain


def norm(w, x, output=lambda w, x: rms(x, w["weight"])):
    return output(w, x)


def heads(x):
    """[head, position, feature]"""
    return torch.stack(x.split(16, -1))


def projected(w, x):
    return [heads(x @ w[f"{name}.weight"].T) for name in "qkv"]


def rows_of(name, owner):
    """Projections from one matrix, where `owner(n)` says whether its n-th 16 rows are a query, a key or a value."""

    def project(w, x):
        blocks = heads(x @ w[name].T)
        return [blocks[[n for n in range(len(blocks)) if owner(n) == letter]] for letter in "qkv"]

    return project


def halves(m, width):
    return m, m + width // 2


def neighbours(m, width):
    return 2 * m, 2 * m + 1


def attention(
    w,
    x,
    real,
    layer,
    project=projected,
    before=lambda w, name, x: x,
    after=lambda w, name, x: x,
    turning=16,
    pair=halves,
    omega=lambda m, **_: 10_000 ** (-m / 8),
    factor=1,
    group=lambda h, heads, groups: h * groups // heads,
    score=lambda s, **_: s,
    sees=lambda **_: True,
    sink=lambda w, h: 0,
    gate=lambda w, x: 1,
):
    length = len(x)
    i, j = torch.meshgrid(*[torch.arange(length, dtype=x.dtype)] * 2, indexing="ij")
    q, k, v = (before(w, name, each) for name, each in zip("qkv", project(w, x), strict=True))
    rotations = torch.eye(q.size(-1), dtype=x.dtype).repeat(length, 1, 1)
    for m in range(turning // 2):
        (a, b), angle = pair(m, turning), j[0] * omega(m=m, length=length, layer=layer)
        rotations[:, a, a] = rotations[:, b, b] = factor * angle.cos()
        rotations[:, b, a], rotations[:, a, b] = factor * angle.sin(), -factor * angle.sin()
    q, k = (after(w, name, (rotations @ each[..., None])[..., 0]) for name, each in zip("qk", (q, k), strict=True))
    visible = (j <= i) & (real | (i == j)) & sees(i=i, j=j, layer=layer, start=real.int().argmax())
    outputs = []
    for h in range(len(q)):
        g = group(h, len(q), len(k))
        weights = score(q[h] @ k[g].T / q.size(-1) ** 0.5, i=i, j=j, h=h, w=w, layer=layer).exp().where(visible, 0)
        outputs.append(weights @ v[g] / (weights.sum(1, keepdim=True) + sink(w, h)))
    return (torch.cat(outputs, 1) * gate(w, x)) @ w["o.weight"].T


def swiglu(gate, up):
    return gate / (1 + torch.exp(-gate)) * up


def apart(w, prefix=""):
    return [w[f"{prefix}{name}.weight"] for name in ("gate", "up", "down")]


def feed_forward(w, x, matrices=apart, combine=swiglu):
    gate, up, down = matrices(w)
    return combine(x @ gate.T, x @ up.T) @ down.T


def experts(
    w,
    x,
    top=3,
    rate=lambda logits: logits.exp() / logits.exp().sum(),
    rank=lambda w, ratings: ratings,
    share=lambda rating, total: rating / total,
    matrices=lambda w, e: apart(w, f"experts.{e}."),
    weighted=lambda expert, token, share: share * expert(token),
    shared=lambda w, token: 0,
):
    def expert(e):
        return lambda token: feed_forward(w, token, lambda w: matrices(w, e))

    def one(token):
        ratings = rate(w["router.weight"] @ token)
        best = rank(w, ratings).argsort(descending=True)[:top].tolist()
        total = ratings[best].sum()
        return sum(weighted(expert(e), token, share(ratings[e], total)) for e in best) + shared(w, token)

    return torch.stack([one(token) for token in x])


def layer(w, x, attend, feed, step=lambda x, f, n: x + f(n(x)), output=None):
    """`attend` and `feed` are the module's own sublayers, which have their own formulas."""
    norms = [lambda x, gain=gain: rms(x, gain) for name, gain in w.items() if name.startswith("norm")]
    return output(x, attend, feed, *norms) if output else step(step(x, attend, norms[0]), feed, norms[1])


def model(w, ids, layers, words=lambda x: x, head="head.weight", logits=lambda z: z):
    x = words(w["embedding.weight"][ids])
    for each in layers:
        x = each(x)
    return logits(rms(x, w["norm.weight"]) @ w[head].T)
