"""`compare(..., loaded=True)` names each wrong tensor, and what happened to it."""

import copy

import pytest
import torch
from data.decoders import HEAD, original, port

from transformer_spec import compare, transfer

QKV, OUT, GATE_UP = "layers.1.attention.qkv.weight", "layers.1.attention.out.weight", "layers.1.gate_up.weight"
FIRST, SECOND, DOWN = "layers.0.first.weight", "layers.0.second.weight", "layers.0.down.weight"
ORIGINAL = original()
THEIRS = ORIGINAL.state_dict()
Q, K, V = (THEIRS[f"layers.1.attention.{name}.weight"] for name in "qkv")


def interleaved(weight):
    return weight.unflatten(0, (-1, 2, HEAD // 2)).transpose(1, 2).flatten(0, 2)


def by_group(qkv):
    return torch.cat([each.view(2, -1, 16) for each in qkv.split([16, 8, 8])], 1).flatten(0, 1)


def unturned(qkv):
    return torch.cat([interleaved(qkv[:24]), qkv[24:]])  # for a head of 4, the permutation undoes itself


# By name: the wrong tensors, given the right ones; the topic; and what is said.
MISTAKES = {
    "transposed": (lambda w: {OUT: w[OUT].T}, "transposed", "Transposed"),
    "reshaped": (lambda w: {DOWN: w[DOWN].T.reshape(16, 24)}, "transposed", "Reshaped"),
    "norms swapped": (lambda w: {FIRST: w[SECOND], SECOND: w[FIRST]}, "swapped", "`layers.*.first.weight` and"),
    "gate and up swapped": (lambda w: {GATE_UP: w[GATE_UP].roll(24, 0)}, "swapped", "`layers.*.up.weight`"),
    "never loaded": (lambda w: {DOWN: port().state_dict()[DOWN]}, "never loaded", "Never loaded"),
    "gain left at one": (lambda w: {"norm.weight": torch.ones(16)}, "never loaded", "Never loaded"),
    "another layer": (lambda w: {QKV: w[QKV.replace("1", "0")]}, "another layer", "1 holds the weights of layer 0"),
    "head from the embedding": (lambda w: {"head.weight": w["words.weight"]}, "another weight", "`words.weight` in"),
    "not permuted": (lambda w: {QKV: unturned(w[QKV])}, "rotary pairing", "not permuted"),
    "groups": (lambda w: {QKV: torch.cat([interleaved(Q), interleaved(K), V])}, "head order", "groups of heads"),
    "packed by group": (lambda w: {QKV: by_group(w[QKV])}, "packing", "packed in another order"),
    "one added": (lambda w: {FIRST: w[FIRST] + 1}, "offset", "Too large by 1"),
    "scaled": (lambda w: {"words.weight": w["words.weight"] * 4}, "scaled", "Multiplied by 4"),
    "through bfloat16": (lambda w: {DOWN: w[DOWN].bfloat16().float()}, "rounded", "Rounded to bfloat16"),
    "fine-tuned": (lambda w: {DOWN: w[DOWN] + 0.05 * w[DOWN].flip(0)}, "other values", "another checkpoint"),
}


@pytest.fixture(scope="module")
def right():
    transfer(ORIGINAL, module := port())
    return module


def spoilt(right, spoil):
    module, changes = copy.deepcopy(right), spoil(right.state_dict())
    module.load_state_dict(changes, strict=False)
    return module, changes


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_in_loading_is_named_with_its_tensors(right, name):
    spoil, topic, words = MISTAKES[name]
    module, changes = spoilt(right, spoil)
    result = compare(ORIGINAL, module, loaded=True)
    assert result.changed
    assert [(each.topic, {*each.names}) for each in result.differences] == [(topic, changes.keys())], result
    assert words in result.differences[0].summary


def test_the_right_weights_pass_in_any_dtype(right):
    assert compare(ORIGINAL, right, loaded=True)
    assert compare(ORIGINAL, copy.deepcopy(right).bfloat16(), loaded=True)


def test_hidden_units_may_go_in_any_order_if_all_their_weights_do(right):
    def reversed_units(w):
        down = GATE_UP.replace("gate_up", "down")
        return {GATE_UP: w[GATE_UP].view(2, 24, 16).flip(1).flatten(0, 1), down: w[down].flip(1)}

    assert compare(ORIGINAL, spoilt(right, reversed_units)[0], loaded=True)
