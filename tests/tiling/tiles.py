"""Attention kernels in several styles. One switch seeds one fault."""

import math

import numpy as np
import torch


def online(switch="", tile=16):
    def attention(q, k, v, causal=False, window=None, scale=None, mask=None, cu_seqlens=None):
        if switch == "strides" and not k.is_contiguous():
            k = k.as_strided(k.shape, k.contiguous().stride())
        group = q.size(1) // k.size(1)
        k, v = (x.repeat(1, group, 1, 1) if switch == "groups tiled" else x.repeat_interleave(group, 1) for x in (k, v))
        if switch == "first row's keys":
            k = k[:1]
        usual = {"unscaled": 1, "fixed scale": 0.25}.get(switch, q.size(-1) ** -0.5)
        scale = usual if scale is None or switch == "scale ignored" else scale
        q = q.mul_(scale) if switch == "overwrites" else q * scale
        rows, keys = torch.arange(q.size(2))[:, None], q.size(2) if switch == "length of q" else k.size(2)
        keys = min(keys, q.size(2) + tile) if switch == "loop bound by q" else keys
        top = q.new_full((*q.shape[:3], 1), 0.0 if switch == "starts at zero" else -math.inf)
        total, mixed = torch.zeros_like(top), 0
        for start in range(0, max(keys - tile + 1, 1) if switch == "last tile dropped" else keys, tile):
            here = torch.arange(start, min(start + tile, keys))
            hidden = causal & ((here - start if switch == "causal by tile" else here) > rows)
            if window and switch != "window ignored":
                hidden = hidden | (rows - here >= window + (switch == "window grows" and start > 0))
            if mask is not None:
                hidden = hidden | ~mask[..., here]
            if cu_seqlens is not None:
                own, theirs = (torch.bucketize(each, cu_seqlens, right=True) for each in (rows, here))
                hidden = hidden | (own < theirs if switch == "documents leak" else own != theirs)
            scores = (q @ k[:, :, here].mT).masked_fill(hidden, -math.inf)
            new = torch.maximum(top, scores.amax(-1, keepdim=True)).detach()
            new = torch.zeros_like(new) if switch == "no maximum" else new
            safe = new if switch == "hidden tile" else new.nan_to_num(neginf=0)
            weights, shrink = (scores - safe).exp(), (top - safe).exp()
            total = total * (1 if switch == "sum not rescaled" else shrink) + weights.sum(-1, keepdim=True)
            mixed, top = mixed * shrink + (weights.half().to(v) if switch == "rounds" else weights) @ v[:, :, here], new
        if switch in ("log-sum", "log-sum in two bases"):
            return mixed / total, top + (total.log() if switch == "log-sum" else total.log2())
        return mixed / total

    return attention


def with_backward(switch=""):
    class Flash(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q, k, v, causal, scale=None):
            ctx.causal, output = causal, online()(q, k, v, causal, scale=scale)
            ctx.scale = scale if scale and switch != "usual scale" else q.size(-1) ** -0.5
            ctx.save_for_backward(q, k, v, output)
            return output

        @staticmethod
        def backward(ctx, upstream):
            q, k, v, output = ctx.saved_tensors
            if switch == "upstream strides":
                upstream = upstream.as_strided(upstream.shape, upstream.contiguous().stride())
            scale, later = ctx.scale, torch.ones(q.size(2), k.size(2), dtype=torch.bool).triu(1)
            weights = (
                (q @ k.mT * scale).masked_fill(later & (ctx.causal and switch != "mask lost"), -math.inf).softmax(-1)
            )
            slopes = weights * (upstream @ v.mT - (upstream * output).sum(-1, keepdim=True))
            return (
                slopes @ k * (1 if switch == "dq unscaled" else scale),
                slopes.mT @ q * scale,
                weights.mT @ upstream,
                None,
                None,
            )[: len(ctx.needs_input_grad)]

    return Flash.apply


def in_numpy(Q, K, V, block_size):
    """One head."""
    tiles = [Q[start : start + block_size] @ K.T / np.sqrt(Q.shape[1]) for start in range(0, len(Q), block_size)]
    weights = np.exp(np.concatenate([each - np.max(each, axis=1, keepdims=True) for each in tiles]))
    return weights @ V / weights.sum(1, keepdims=True)


def positions_first(q, k, v, softmax_scale=None):
    assert q.size(1) % 64 == 0 and q.dtype == torch.float16
    return online()(*(each.transpose(1, 2).float() for each in (q, k, v)), scale=softmax_scale).transpose(1, 2).half()


def packed(q, k, v, cu_seqlens, max_seqlen):
    return online()(*(each.transpose(0, 1)[None] for each in (q, k, v)), cu_seqlens=cu_seqlens)[0].transpose(0, 1)


def biased(is_scaled):
    def attention(k, v, q, attn_bias=None):
        """Its keys come first."""
        scale = q.size(-1) ** -0.5
        bias = q.new_zeros(*q.shape[:3], k.size(2))
        bias += 0 if attn_bias is None else attn_bias * (scale if is_scaled else 1)
        tiles = zip(q.split(16, 2), bias.split(16, 2), strict=True)
        return torch.cat([(rows @ k.mT * scale + own).softmax(-1) @ v for rows, own in tiles], 2)

    return attention


def centred(q, k, v):
    """In one piece, with positions before heads. Moving all keys alike changes no weight."""
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k - k[:, :1]) / q.size(-1) ** 0.5
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)
