"""The rules for verdicts: a fault has a failing clause, a guess carries no blame, and a pass accounts for all."""

import inspect
import sys

import plain
import pytest
import torch
import torch.nn.functional as F
from plain import VOCAB, Attention, D, E, H, Layer, Model
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from transformer_spec import check


def causal_layer(attention=Attention):
    return Layer(attention(causal=True))


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        angles = torch.arange(500)[:, None] * 10_000 ** (-torch.arange(0, D, 2) / D)
        self.register_buffer("table", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))

    def forward(self, emb):
        return emb + self.table[: emb.size(1)]


class Gains(Attention):
    def forward(self, x, head_gains=None):
        q, k, v = (self.heads(each(x)) for each in (self.q, self.k, self.v))
        weights = self.scores(q, k).softmax(-1) * (1 if head_gains is None else head_gains)
        return self.o((weights @ v).transpose(1, 2).flatten(2))


class Interleaved(Attention):
    def heads(self, x):
        return x.unflatten(-1, (E, H)).permute(0, 3, 1, 2)


class Insists(Attention):
    def forward(self, x):
        assert x.dtype == self.q.weight.dtype == torch.float32
        return super().forward(x)


class ResultLast(Model):
    def forward(self, ids):
        words = self.words(ids)
        return words, self.head(self.norm(self.layers(words)))


class Checkpointed(Model):
    def __init__(self, late=False, reentrant=False, frozen=False, same_draws=True):
        super().__init__(lambda: nn.Sequential(causal_layer(), nn.Dropout(0.2)))
        self.late, self.options = late, {"use_reentrant": reentrant, "preserve_rng_state": same_draws}
        self.words.requires_grad_(not frozen)

    def body(self, ids):
        x = self.words(ids)
        for layer in self.layers:
            x = checkpoint((lambda h: layer(h)) if self.late else layer, x, **self.options)  # noqa: B023
        return self.norm(x)


class ByDevice(Attention):
    def blocked(self, gap):
        return super().blocked(gap) & (gap.device.type != "cuda")


class Flagged(Attention):
    def __init__(self, forgets=False, unscaled=False):
        super().__init__()
        self.forgets, self.unscaled = forgets, unscaled

    def forward(self, x, is_causal=False, need_weights=False):
        q, k, v = (self.heads(each(x)) for each in (self.q, self.k, self.v))
        is_causal, scale = is_causal and not (need_weights and self.forgets), need_weights and self.unscaled
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, scale=scale or None)
        return self.o(mixed.transpose(1, 2).flatten(2))


class Packed(Attention):
    def __init__(self, together=torch.eq):
        super().__init__()
        self.together = together

    def forward(self, x, doc_ids=None, cu_seqlens=None):
        if cu_seqlens is not None:
            doc_ids = torch.bucketize(torch.arange(x.size(1)), cu_seqlens, right=True)[None]
        q, k, v = (self.heads(each(x)) for each in (self.q, self.k, self.v))
        seen = None if doc_ids is None else self.together(doc_ids[:, None, :, None], doc_ids[:, None, None])
        return self.o(F.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(2))


class PackedUnlessMasked(Attention):
    """A padding mask takes the place of the one that keeps its documents apart."""

    def forward(self, x, key_padding_mask=None, positions=None):
        q, k, v = (self.heads(each(x)) for each in (self.q, self.k, self.v))
        ids = None if positions is None else (positions == 0).cumsum(1)
        seen = None if ids is None else ids[:, None, :, None] == ids[:, None, None]
        seen = seen if key_padding_mask is None else ~key_padding_mask[:, None, None]
        return self.o(F.scaled_dot_product_attention(q, k, v, seen).transpose(1, 2).flatten(2))


class IdsUnlessMasked(PackedUnlessMasked):
    def forward(self, x, key_padding_mask=None, doc_ids=None):
        starts = None if doc_ids is None else 1 - doc_ids.diff(prepend=doc_ids[:, :1] - 1)
        return super().forward(x, key_padding_mask, starts)


class Flex(Attention):
    def mix(self, q, k, v):
        blocks = create_block_mask(lambda b, h, i, j: i >= j, None, None, 2, 2, "cpu")
        return self.o(flex_attention(q, k, v, block_mask=blocks).transpose(1, 2).flatten(2))


class Linear(Attention):
    def mix(self, q, k, v):
        q, k = F.elu(q) + 1, F.elu(k) + 1
        mixed = (q[..., None] * (k[..., None] * v[..., None, :]).cumsum(2)).sum(-2)
        return self.o((mixed / (q * k.sum(2, keepdim=True)).sum(-1, keepdim=True)).transpose(1, 2).flatten(2))


class MixingHead(Model):
    def forward(self, ids):
        return self.head(self.body(ids).cumsum(1))


class TwoTowers(Model):
    def __init__(self):
        super().__init__()
        self.vision = nn.ModuleList([Layer()])

    def forward(self, ids, image=None):
        return super().forward(ids) if image is None else self.vision[0](image["pixels"])


class OwnLoss(Model):
    def forward(self, ids, labels=None):
        logits = super().forward(ids)
        return logits if labels is None else (logits - F.one_hot(labels, VOCAB)).abs().mean()


class Conditioned(nn.Module):
    def __init__(self, pools=False):
        super().__init__()
        self.pools, self.attention, self.gates = pools, Attention(), nn.Linear(D, 2 * D)

    def forward(self, x, condition):
        condition = condition.mean(0, keepdim=True) if self.pools else condition
        gate, shift = self.gates(condition)[:, None].chunk(2, -1)
        return x + gate * self.attention(x + shift)


class ByRank(plain.Halves):
    """Its target's mask is for padding if it has two axes, and for pairs if it has three."""

    def __init__(self):
        super().__init__()
        self.decoder.attention = nn.MultiheadAttention(D, 1, batch_first=True)

    def forward(self, src, tgt, tgt_mask):
        x, memory, layer = self.target(tgt), self.encode(src), self.decoder
        masks = {} if tgt_mask is None else {"key_padding_mask" if tgt_mask.ndim == 2 else "attn_mask": ~tgt_mask}
        x = x + layer.attention(*[layer.a(x)] * 3, **masks)[0]
        x = x + layer.cross(layer.c(x), memory)
        return self.head(x + layer.ff(layer.b(x)))


def test_a_mask_that_may_be_causal_at_another_rank_is_not_called_missing():
    assert "mask.causal-missing" not in [each.id for each in check(ByRank()).findings]


class NormsAllPositions(Model):
    def body(self, ids):
        x = super().body(ids)
        return x / x.norm(dim=(1, 2), keepdim=True)


def test_a_leak_beside_causal_attention_is_not_called_a_missing_mask():
    assert [each.id for each in check(NormsAllPositions()).findings if each.clause] == ["call.sees-the-future"]


@pytest.mark.parametrize(
    "build",
    [
        Named,
        Gains,
        Interleaved,
        Insists,
        ResultLast,
        Checkpointed,
        lambda: Checkpointed(reentrant=True),
        Flagged,
        Packed,
    ],
)
def test_sound_code_conforms(build):
    assert check(build()).verdict == "conforms"


@pytest.mark.filterwarnings("ignore:(None of the inputs|flex_attention called)")
@pytest.mark.parametrize(
    ("build", "cause", "clause"),
    [
        (lambda: Checkpointed(late=True), "gradient.checkpointing", "gradient.checkpointing-changes-nothing"),
        (lambda: Checkpointed(same_draws=False), "gradient.checkpointing", "gradient.checkpointing-changes-nothing"),
        (lambda: Checkpointed(False, True, True), "gradient.checkpointing", "gradient.checkpointing-changes-nothing"),
        (lambda: ByDevice(causal=True), "call.depends-on-the-device", "call.same-on-every-device"),
        (lambda: Flagged(forgets=True), "declared.causal-ignored", "declared.causal-hides-the-future"),
        (lambda: Flagged(unscaled=True), "declared.path-differs", "declared.paths-agree"),
        (lambda: Packed(torch.ge), "declared.documents-mix", "declared.documents-stay-apart"),
        (IdsUnlessMasked, "declared.documents-mix", "declared.documents-stay-apart"),
        (Flex, "precision.flex-refused", "precision.holds-in-its-own-dtype"),
        (lambda: Model(lambda: causal_layer(Linear)), "declared.causal-ignored", "declared.causal-hides-the-future"),
    ],
)
def test_a_fault_names_the_clause_that_fails(build, cause, clause):
    report = check(build())
    assert [(each.id, each.clause) for each in report.findings if each.severity == "fault"] == [(cause, clause)]
    assert clause in [each.id for each in report.clauses if each.status == "failed"]


@pytest.mark.parametrize(
    ("build", "part"),
    [(MixingHead, "unchecked.unreadable"), (TwoTowers, "unchecked.layers-never-ran"), (OwnLoss, "unchecked.loss")],
)
def test_what_was_not_understood_is_unchecked_until_it_is_allowed(build, part):
    report = check(build())
    assert report.verdict == "unchecked" and [each.id for each in report.findings if each.cause.blocks] == [part]
    assert ("Behaviour", "holds") in [(each.name, each.status) for each in report.aspects]
    assert check(build(), allow=part).verdict == "variant"


def test_a_guessed_call_carries_no_blame_and_a_given_one_is_held_to_the_laws():
    example = (torch.randn(1, 6, D), torch.randn(1, D)), {}
    assert [check(Conditioned(pools)).verdict for pools in (False, True)] == ["unchecked"] * 2
    sound = check(Conditioned(), example=example)
    assert sound.verdict == "unchecked" and "rows apart" in sound.aspects[0].details
    example = (torch.randn(3, 6, D), torch.randn(3, D)), {}
    assert [each.id for each in check(Conditioned(True), example=example).findings][0] == "call.rows-mix"


def test_positions_that_pack_only_without_a_mask_are_a_condition_to_state():
    report = check(PackedUnlessMasked())
    assert report and [each.id for each in report.findings] == ["declared.packing-has-conditions"]


class TwoPaths(Attention):
    has_kernel = False

    def scores(self, q, k):
        if q.ndim != 4:
            raise ValueError("it takes heads")
        if self.has_kernel:
            return q @ k.mT
        return super().scores(q, k)


def test_a_branch_that_never_ran_is_listed():
    tracing = sys.gettrace()  # coverage's, which would keep ours out
    sys.settrace(None)
    try:
        (never,) = [each.details for each in check(TwoPaths()).aspects if each.name == "Never ran"]
    finally:
        sys.settrace(tracing)
    line = inspect.getsourcelines(TwoPaths.scores)[1] + 4
    assert [each.rpartition("/")[2] for each in never] == [f"test_trust.py:{line}, under `if self.has_kernel`"]


def test_a_class_and_a_path_are_checked_as_by_the_command():
    assert check(nn.MultiheadAttention).verdict == "conforms"
    report = check(f"{plain.__file__}:Attention()")
    assert report and report.to_dict()["target"].endswith("Attention()") and "Behaviour" in str(report)
    assert not check("absent.py") and "There is no file" in str(check("absent.py"))
    with pytest.raises(TypeError, match="call cannot reach"):
        check("absent.py", call=print)


class Scaled(Layer):
    def __init__(self, attention=None, residual=1):
        super().__init__(attention)
        self.first, self.second, self.residual = (
            nn.Parameter(torch.ones(D)),
            nn.Parameter(torch.ones(1, 1, D)),
            residual,
        )

    def forward(self, x):
        x = x + self.first * self.attention(self.a(x))
        return self.residual * x + self.ff(self.b(x)) * self.second


class Unscaled(Attention):
    def scores(self, q, k):
        return q @ k.mT


def test_a_gain_after_each_sublayer_is_a_design_and_hides_no_fault():
    for module in Scaled(), Model(lambda: Scaled(Attention(causal=True))):
        assert [each.id for each in check(module).findings] == ["wiring.layer-scale"]
    assert {each.id for each in check(Scaled(Unscaled())).findings} == {"wiring.layer-scale", "attention.scale"}
    assert check(Scaled(residual=0)).verdict == "deviates"


class Noisy(Layer):
    def __init__(self, is_used):
        super().__init__()
        self.spread, self.is_used = nn.Parameter(torch.ones(D)), is_used

    def forward(self, x):
        return super().forward(x + self.spread * torch.randn_like(x) if self.training and self.is_used else x)


def test_a_weight_that_serves_only_in_training_is_not_unused():
    assert check(Noisy(True)) and [each.id for each in check(Noisy(False)).findings] == ["parameters.unused"]
