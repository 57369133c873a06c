"""A Triton kernel, on the GPU or else through Triton's interpreter. Run by `nox -s triton`."""

import os

import pytest
import torch

from transformer_spec import check

os.environ["TRITON_INTERPRET"] = str(int(not torch.cuda.is_available()))

import triton  # noqa: E402
import triton.language as tl  # noqa: E402


@triton.jit
def forward(q, k, v, out, queries, keys, scale, WIDTH: tl.constexpr, TILE: tl.constexpr, FAULT: tl.constexpr):
    rows, features = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.arange(0, WIDTH)[None, :]
    mine = (tl.program_id(1) * queries + rows[:, None]) * WIDTH + features
    asked = tl.load(q + mine, rows[:, None] < queries, 0.0).to(tl.float32) * scale
    top, total = tl.full([TILE], float("-inf"), tl.float32), tl.zeros([TILE], tl.float32)
    mixed = tl.zeros([TILE, WIDTH], tl.float32)
    for start in range(0, keys, TILE):
        here = start + tl.arange(0, TILE)
        theirs, is_real = (tl.program_id(1) * keys + here[:, None]) * WIDTH + features, here < keys
        scores = tl.dot(asked, tl.trans(tl.load(k + theirs, is_real[:, None], 0.0).to(tl.float32)))
        if FAULT != 1:
            scores = tl.where(is_real[None, :], scores, float("-inf"))
        new = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new[:, None]), tl.exp(top - new)
        total = total * shrink + tl.sum(weights, 1)
        if FAULT != 2:
            mixed *= shrink[:, None]
        mixed += tl.dot(weights, tl.load(v + theirs, is_real[:, None], 0.0).to(tl.float32))
        top = new
    tl.store(out + mine, mixed / total[:, None], rows[:, None] < queries)


@pytest.mark.parametrize(("fault", "found"), [(0, []), (1, ["kernel.last-tile"]), (2, ["kernel.between-tiles"])])
def test_a_triton_kernel(fault, found):
    def attention(q, k, v):
        batch, heads, queries, width = q.shape
        assert k.size(1) == heads
        q, k, v = (each.contiguous() for each in (q, k, v))
        out, grid = torch.empty_like(q), (triton.cdiv(queries, 64), batch * heads)
        forward[grid](q, k, v, out, queries, k.size(2), width**-0.5, width, 64, fault)
        return out

    report = check(attention)
    assert [each.id for each in report.findings] == found and bool(report) != bool(found), report
