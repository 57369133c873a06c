"""What any of today's decoders must do: rotary positions, grouped keys, windows and routed experts."""

import torch
from torch import nn

from transformer_spec.core.clause import BLOCKS, MODEL, PARTS, ROTARY, Need, NotRun, clause
from transformer_spec.core.compare import COARSE, difference
from transformer_spec.spec.modern.subjects import SUBJECTS as SUBJECTS

ROUNDED = 2e-2  # sound models round their sines and cosines to bfloat16; rounded angles are off by far more


def rotary(subject):
    return [each for each in subject.measured if each.turns]


def assert_steady(subject, matrices, complaint):
    """The matrices [position, row, column] are all the first one."""
    error = difference(matrices, matrices[:1].expand_as(matrices))
    assert error <= max(subject.tolerance, ROUNDED), f"{complaint}, by {error:.2g} of the largest entry"


@clause(
    "rotary.only-distance-counts",
    source="Su et al., RoFormer §3.1",
    why="Otherwise a phrase is read differently at each place in the text, and what is learnt at one does not carry.",
    formula="(R_i q) · (R_j k) = (R_(i-j) q) · (R_0 k)",
    met_in="modern/attention.py:rotate",
    kinds=BLOCKS + MODEL + ROTARY,
    needs=[Need.ROTARY],
)
def test_scores_depend_on_positions_only_through_distance(subject, case):
    """Moving a query and a key by the same number of positions leaves their score as it was."""
    for attention in rotary(subject):
        queries, keys = attention.turns
        length = len(queries)
        for distance in sorted({0, min(1, length - 1), length // 2}):  # the first two imply the rest, but for drift
            scores = queries[distance:].mT @ keys[: length - distance]  # of each feature with each
            assert_steady(subject, scores, f"in {attention.name}, scores at distance {distance} vary with the position")


@clause(
    "rotary.keeps-length",
    source="Su et al., RoFormer §3.2",
    why="Otherwise some positions attend more sharply than others, or draw more attention, whatever stands there.",
    formula="|R_i x| = |R_0 x|",
    met_in="modern/attention.py:rotate",
    kinds=BLOCKS + MODEL + ROTARY,
    needs=[Need.ROTARY],
)
def test_rotation_keeps_length(subject, case):
    """A query or a key has the same length at every position.

    A factor that is the same at all of them, such as YaRN's, is part of the scale.
    """
    for attention in rotary(subject):
        for name, turns in zip(("query", "key"), attention.turns, strict=True):
            assert_steady(subject, turns.mT @ turns, f"in {attention.name}, a {name}'s length varies with its position")


@clause(
    "groups.share-key-and-value",
    source="Ainslie et al., GQA §2.2",
    why="Otherwise a head finds a word by one group's key, and takes another group's value.",
    met_in="modern/attention.py:Attention",
    kinds=BLOCKS + MODEL,
    needs=[Need.GROUPS],
)
def test_a_group_shares_one_key_and_one_value(subject, case):
    """Two query heads read the same key head exactly when they read the same value head."""
    for attention in subject.measured:
        keys, values = attention.key_of, attention.value_of
        pairs = set(zip(keys, values, strict=True))
        assert len(pairs) == len(set(keys)) == len(set(values)), (
            f"in {attention.name}, the heads read the keys {list(keys)} but the values {list(values)}"
        )


@clause(
    "window.hides-what-lies-beyond",
    source="Jiang et al., Mistral 7B §2",
    why="A window that is lost on one path shows only on long inputs, as a model that serves worse than it trained.",
    formula="query i sees key j <= i exactly when i - j < window",
    met_in="modern/attention.py:blocked_keys",
    kinds=BLOCKS + MODEL,
    needs=[Need.WINDOW],
)
def test_a_window_hides_exactly_what_lies_beyond_it(subject, case):
    """Of the keys up to its own, a query sees all those in its window and no others, however the module is called."""
    ways = [(each, reach) for each in subject.measured if each.window for reach in each.reaches]
    if all(reach.size(1) <= attention.window for attention, reach in ways):
        raise NotRun("no input was longer than the window")
    for attention, reach in ways:
        queries, keys = reach.shape
        distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        wrong = (reach.cpu() != (distance < attention.window)) & (distance >= 0)
        assert not wrong.any(), (
            f"in {attention.name}, a window of {attention.window} keys"
            f" {'shows' if reach.cpu()[wrong][0] else 'hides'} a key at distance {int(distance[wrong][0])}"
        )


@clause(
    "experts.tokens-are-independent",
    source="Jiang et al., Mixtral of Experts §2.1",
    why="Otherwise a token's output depends on later tokens, and on the other rows of its batch.",
    formula="y = sum over the top k experts e of w_e(x) ffn_e(x)",
    met_in="modern/experts.py:Mixture",
    kinds=BLOCKS + MODEL + PARTS,
    needs=[Need.EXPERTS],
)
def test_each_tokens_experts_are_independent_of_other_tokens(subject, case):
    """A block of experts gives each token what it gives that token alone, even when all tokens want the same expert."""
    shape = case.sizes.batch, case.sizes.length, stream_width(subject)
    varied = case.noise(torch.empty(shape, dtype=torch.float64, device=subject.device))
    crowded = varied[:1, :1].expand(shape).contiguous()
    for mixture in subject.mixtures:
        for tokens in (varied, crowded):
            alone = torch.cat([mixture(token[None, None].clone()) for token in tokens.flatten(0, 1)])
            error = difference(mixture(tokens.clone()).flatten(0, 1), alone.flatten(0, 1))
            # Routers often work in float32 inside a float64 model.
            assert error <= max(subject.tolerance, COARSE), f"other tokens change a token's output by {error:.2g}"


def stream_width(subject):
    """The width of the vectors that pass from layer to layer."""
    if subject.kind != "model" or "x" in subject.vectors:
        return subject.widths["x"]
    for module in subject.module.modules():
        if isinstance(module, nn.Embedding):
            return module.embedding_dim
    raise NotRun("the model has no embedding to tell its width")
