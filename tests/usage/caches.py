"""The same decoder, with its cache driven in each of the ways that public code drives one."""

from dataclasses import dataclass

import torch
from torch import nn

from usage.decoder import CONTEXT, DEPTH, HEAD, HEADS, WIDTH, WORDS, Attention, Body, Layer


class KVCache:
    def __init__(self, n_layers):
        self.entries = [None] * n_layers


class OwnObject(Body):
    def forward(self, ids, cache: KVCache | None = None):
        logits, kept = self.run(ids, cache and cache.entries)
        if cache:
            cache.entries = kept
        return logits


class SizedCache:
    def __init__(self, batch_size, num_heads, seq_len, head_dim):
        self.entries, self.shape = None, (batch_size, num_heads, seq_len, head_dim)


class SizedObject(OwnObject):
    def __init__(self):
        super().__init__()
        self.n_head = HEADS

    def forward(self, ids, cache: SizedCache | None = None):
        assert cache is None or cache.shape[:2] + cache.shape[3:] == (len(ids), HEADS, HEAD)
        return super().forward(ids, cache)


class Unannotated(OwnObject):
    def forward(self, ids, cache=None):
        return super().forward(ids, cache)


class InDict(Body):
    def forward(self, ids, kv_cache=None):
        logits, kept = self.run(ids, (kv_cache or {}).get("layers"))
        if kv_cache is not None:
            kv_cache["layers"] = kept
        return logits


@dataclass
class Output:
    logits: torch.Tensor
    cache: list


class CallerCounts(Body):
    """Positions start from 0 unless the caller says otherwise."""

    def forward(self, ids, position_ids=None, cache=None):
        return Output(*self.run(ids, cache, start=0, positions=position_ids))


class WholeSequence(Body):
    def forward(self, ids, cache=None, return_intermediates=False):
        logits, kept = self.run(ids[:, cache[0][0].size(2) if cache else 0 :], cache)
        return (logits, kept) if return_intermediates else logits


class Flag(Body):
    kept, count = None, 0

    def reset_kv_cache(self):
        self.kept = None
        self.count *= self.fault == "counter not reset"

    def forward(self, ids, use_cache=False):
        if not use_cache:
            return self.run(ids)[0]
        logits, self.kept = self.run(ids, self.kept, start=self.count)
        self.count += ids.size(1)
        return logits


class AlwaysOn(Flag):
    def forward(self, ids):
        return super().forward(ids, use_cache=True)


class Slots(Body):
    """Keys and values are written into tensors of a fixed size."""

    def allocate(self, batch, length):
        self.cache_k, self.cache_v = (torch.zeros(DEPTH, batch, HEADS, length, HEAD) for _ in "kv")

    def through_slots(self, ids, positions):
        x, batch, start = self.embed(ids, positions), len(ids), int(positions[0])
        for number, layer in enumerate(self.layers):
            number *= self.fault != "one entry for all layers"
            q, k, v = layer.attention.project(layer.a(x), positions)
            slots = positions + (start > 0 and self.fault == "written one late")
            self.cache_k[number, :batch, :, slots], self.cache_v[number, :batch, :, slots] = k, v
            keys, values = self.cache_k[number, :batch].clone(), self.cache_v[number, :batch].clone()
            x = layer.finish(x, layer.attention.attend(q, keys, values, start=start))
        return self.head(self.norm(x))


class StartPos(Slots):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.allocate(8, CONTEXT)

    def forward(self, tokens, start_pos: int):
        return self.through_slots(tokens, torch.arange(start_pos, start_pos + tokens.size(1)))


class OneAtATime(StartPos):
    def forward(self, tokens, start_pos: int):
        assert tokens.size(1) == 1, "one token at a time"
        return super().forward(tokens, start_pos)


class InputPos(Slots):
    def setup_caches(self, max_batch_size, max_seq_length):
        self.allocate(max_batch_size, max_seq_length + 3)

    def forward(self, idx, input_pos=None):
        return self.through_slots(idx, input_pos)


class LastOnly(Body):
    def forward(self, ids, past=None):
        logits, kept = self.run(ids, past)
        return logits[:, -1], kept


class RefusesChunks(Body):
    def forward(self, ids, past=None):
        if past and ids.size(1) > 1:
            raise RuntimeError("after the prompt, one token at a time")
        return self.run(ids, past)


class Rescaled(Body):
    """Positions shrink once the input is longer than 16, so earlier outputs change with the length."""

    def forward(self, ids, past=None):
        start = past[0][0].size(2) if past else 0
        stop = start + ids.size(1)
        return self.run(ids, past, positions=torch.arange(start, stop) * min(16 / stop, 1))


class IgnoresIt(Body):
    def forward(self, ids, past_key_values=None):
        return self.run(ids)[0]


class CausalUnlessMasked(Attention):
    def forward(self, x, attn_mask=None, past=None):
        start = past[0].size(2) if past else 0
        q, k, v = self.project(x, torch.arange(start, start + x.size(1)))
        used, kept = self.join(k, v, past)
        is_causal = attn_mask is None and (not past or self.fault == "top left")
        heads = nn.functional.scaled_dot_product_attention(q, *used, attn_mask, is_causal=is_causal)
        return self.out(heads.transpose(1, 2).flatten(2)), kept


class Translator(nn.Module):
    """Its cache holds the source's keys too."""

    def __init__(self, fault=""):
        super().__init__()
        self.fault, self.pad_id, self.source_keys = fault, 0, None
        self.source, self.target, self.places = (nn.Embedding(size, WIDTH) for size in (WORDS, WORDS, CONTEXT))
        self.layer, self.cross = Layer(fault=fault), Attention(scheme="none")
        self.head = nn.Linear(WIDTH, WORDS)

    def encode(self, src):
        return self.cross.project(self.source(src) + self.places(torch.arange(src.size(1))), None)[1:]

    def forward(self, src, tgt, cache=None):
        own, source = cache or (None, None)
        if self.fault == "source kept" and cache:
            source = self.source_keys = self.source_keys or source
        source = source or self.encode(src)
        x, own = self.layer(self.target(tgt), own)
        real = (src != self.pad_id) | (cache is not None and self.fault == "source padding forgotten")
        q = self.cross.project(x, None)[0]
        heads = nn.functional.scaled_dot_product_attention(q, *source, real[:, None, None])
        return self.head(x + self.cross.out(heads.transpose(1, 2).flatten(2))), (own, source)
