"""Generation loops. `Sampler` has every option and the seeded faults; the others are sound, in other conventions."""

import torch
import torch.nn.functional as F

from usage.caches import Flag, Translator
from usage.decoder import Plain, Tuples

BOS, EOS = 1, 2


class Sampler(Tuples):
    def generate(
        self,
        ids,
        max_new_tokens,
        attention_mask=None,
        do_sample=False,
        temperature=1.0,
        top_k=None,
        top_p=None,
        repetition_penalty=1.0,
        eos_token_id=None,
        pad_token_id=0,
    ):
        fault, past, new = self.fault, None, ids
        mask = torch.ones_like(ids) if attention_mask is None else attention_mask
        finished = (ids == eos_token_id).any(1) if fault == "end in prompt" and eos_token_id else ids[:, 0] < 0
        for step in range(10**9 if fault == "no limit" else max_new_tokens + (fault == "one too many")):
            positions = (torch.ones_like(mask) if fault == "padding counts" else mask).cumsum(1) - 1
            positions = positions[:, : new.size(1)] if fault == "loop restarts" else positions[:, -new.size(1) :]
            real = None if fault == "mask not passed" else mask[:, -1:] if fault == "no past" and past else mask
            logits, past = self.run(new, None if fault == "no past" else past, real, positions=positions.clamp(0, 47))
            logits = logits[:, {"first position": 0, "last but one": -2}.get(fault, -1) if new is ids else -1]
            logits = self.penalised(logits, ids, repetition_penalty)
            logits = logits.roll(1, 1) if fault == "next id" and new is not ids else logits
            is_drawn = do_sample or fault == "always samples"
            new = self.sample(logits, temperature, top_k, top_p) if is_drawn else logits.argmax(-1, keepdim=True)
            if fault != "rows run on":
                new = new.masked_fill(finished[:, None], pad_token_id)
            ids, mask = torch.cat([ids, new], 1), F.pad(mask, (0, 1), value=1)
            is_tested = fault != "end ignored" and (step or fault != "first token untested")
            if eos_token_id is not None and is_tested:
                finished = (finished & (fault != "rows resume")) | (new[:, 0] == eos_token_id)
            if finished.any() if fault == "any row ends all" else finished.all():
                break
        return ids

    def penalised(self, logits, ids, penalty):
        seen = logits.gather(1, ids)
        lowered = torch.where((seen < 0) & (self.fault != "penalty divides"), seen * penalty, seen / penalty)
        return logits.scatter(1, ids, lowered)

    def sample(self, logits, temperature, top_k, top_p):
        fault = self.fault
        logits = logits.softmax(-1) if fault == "softmax twice" else logits
        logits = logits * temperature if fault == "temperature multiplies" else logits / temperature
        logits, order = logits.sort(descending=True)
        if top_k and top_k < logits.size(1):
            least = logits[:1, top_k - 1, None] if fault == "one threshold" else logits[:, top_k - 1, None]
            least = torch.minimum(least, logits[:, :1])
            dropped = logits <= least if fault == "top-k one short" else logits < least
            logits = logits.masked_fill(dropped, 0 if fault == "top-k fills 0" else -torch.inf)
        shares = logits.softmax(-1)
        if top_p:
            dropped = shares.cumsum(-1) - (0 if fault == "top-p one short" else shares) >= top_p
            dropped[:, 0] = False
            shares = shares.masked_fill(dropped & (fault != "top-p no effect"), 0)
        drawn = torch.multinomial(shares, 1)
        return drawn if fault == "index not mapped" else order.gather(1, drawn)


class Cropping(Plain):
    """It always samples, and crops to its block size."""

    def __init__(self, fault=""):
        super().__init__(fault, scheme="learned")

    def generate(self, idx, max_new_tokens, temperature=1.0):
        for _ in range(max_new_tokens):
            window = idx[:, : self.block_size] if self.fault == "keeps oldest" else idx[:, -self.block_size :]
            window = window[:, :-1] if self.fault == "drops the last" else window
            logits = self(window)[:, 0 if self.fault == "first position" else -1]
            drawn = torch.multinomial((logits / temperature).softmax(-1), 1)
            idx = torch.cat([window if self.fault == "crops the result" else idx, drawn], 1)
        return idx


class Flagged(Flag):
    def generate(self, ids, max_length):
        if self.fault != "never emptied":
            self.reset_kv_cache()
        new = ids
        while ids.size(1) < max_length + (self.fault == "one too many"):
            new = self(ids if self.fault == "feeds everything" else new, use_cache=True)[:, -1:].argmax(-1)
            ids = torch.cat([ids, new], 1)
        return ids


class Yields(Plain):
    def generate(self, tokens: list[int], max_tokens, stop_tokens: list[int] = ()):
        for _ in range(max_tokens):
            tokens = [*tokens, int(self(torch.tensor([tokens]))[0, -1].argmax())]
            yield tokens[-1]
            if tokens[-1] in stop_tokens:
                return


class Ragged(Plain):
    def generate(self, prompts: list[list[int]], max_gen_len):
        rows = [with_context(self, torch.tensor([prompt]), max_gen_len, 48)[0].tolist() for prompt in prompts]
        return [row[len(prompt) :] for row, prompt in zip(rows, prompts, strict=True)], None


def one_dimensional(model, prompt, max_new_tokens, temperature=0.01):
    """It samples by a race of exponentials, and returns statistics too."""
    for _ in range(max_new_tokens):
        shares = (model(prompt[None])[0, -1] / max(temperature, 1e-5)).softmax(-1)
        prompt = torch.cat([prompt, (shares / torch.empty_like(shares).exponential_()).argmax(-1, keepdim=True)])
    return prompt, {"tokens": max_new_tokens}


def either_way(model, ids, max_new_tokens, use_cache=False, typical_p=None):
    past = None
    for _ in range(max_new_tokens):
        new = ids[:, -1:] if past else ids
        logits, past = model(new, past_key_values=past if use_cache else None, use_cache=True)
        past = past if use_cache or model.fault == "no past" else None
        ids = torch.cat([ids, logits[:, -1:].argmax(-1)], 1)
    return ids


def with_context(model, idx, max_new_tokens, context_size):
    for _ in range(max_new_tokens):
        idx = torch.cat([idx, model(idx[:, -context_size:])[:, -1:].argmax(-1)], 1)
    return idx


class Translating(Translator):
    def greedy_decode(self, src, max_len):
        tgt, cache = torch.full((len(src), 1), BOS), None
        src = src.clamp(min=3) if self.fault == "source padding seen" else src
        for _ in range(max_len):
            logits, cache = self(src, tgt[:, -1:], cache)
            ended = (tgt == EOS).any(1, keepdim=True)
            tgt = torch.cat([tgt, logits.argmax(-1).masked_fill(ended, self.pad_id)], 1)
        return tgt[:, 1:]


class Beams(Tuples):
    def beam_search(self, ids, max_new_tokens, beam_size=4):
        return torch.stack([self.search(row[None], max_new_tokens, beam_size) for row in ids])

    def search(self, ids, steps, width):
        scores, past, new = torch.zeros(1), None, ids
        for _ in range(steps):
            logits, past = self.run(new, past)
            gains = logits[:, -1].softmax(-1) if self.fault == "adds probabilities" else logits[:, -1].log_softmax(-1)
            scores, best = (scores[:, None] + gains).flatten().topk(width)
            parents, new = best // gains.size(1), best[:, None] % gains.size(1)
            ids = torch.cat([ids[parents], new], 1)
            if self.fault != "cache not reordered" or len(past[0][0]) < width:
                past = [(k[parents], v[parents]) for k, v in past]
        return ids[0]


def absolute_min_p(model, input_ids, max_new_tokens, min_p=0.05):
    for _ in range(max_new_tokens):
        shares = model(input_ids, use_cache=True)[0][:, -1].softmax(-1)
        input_ids = torch.cat([input_ids, torch.multinomial(shares * (shares >= min_p * min_p), 1)], 1)
    return input_ids


def idle_penalty(model, input_ids, max_new_tokens, repetition_penalty=1.0):
    for _ in range(max_new_tokens):
        input_ids = torch.cat(
            [input_ids, torch.multinomial(model(input_ids, use_cache=True)[0][:, -1].softmax(-1), 1)], 1
        )
    return input_ids
