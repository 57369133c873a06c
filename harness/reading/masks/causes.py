"""The ways in which a mask fails to reach the right scores."""

import torch

from ...core.case import future
from ...core.causes import Cause

PLACEMENT = Cause(
    "mask.placement",
    "The mask {falls on the wrong rows, heads or keys}.",
    "Each row's mask should fall on that row's keys, in every head.",
    "Shape it [batch, 1, 1, key] or [batch, 1, query, key]; over batch x heads, use `repeat_interleave`.",
    ways={
        "is tiled over the heads instead of interleaved, so rows get each other's masks": [
            {"place": lambda mask, heads: mask.repeat(heads, 1, 1, 1).view(len(mask), heads, *mask.shape[2:])},
            {"place": lambda m, h: m.repeat_interleave(h, 0).view(h, len(m), *m.shape[2:]).transpose(0, 1)},
        ],
        "is one axis short, so its rows land on the heads": [{"place": lambda mask, heads: mask.transpose(0, 1)}],
        "of the first row is used for all rows": [{"place": lambda mask, heads: mask[:1]}],
        "reaches the first head only": [
            {"place": lambda mask, heads: torch.cat([mask, *[torch.zeros_like(mask)] * (heads - 1)], 1)}
        ],
        "is transposed, so a causal mask hides the past": [{"place": lambda mask, heads: mask.mT}],
        "ends one key late, so the next word or the first pad is seen": [
            {"place": lambda mask, heads: torch.nn.functional.pad(mask, (1, -1))}
        ],
        "begins one key early, so the last real key is hidden": [
            {"place": lambda mask, heads: torch.cat([mask[..., 1:], torch.full_like(mask[..., :1], -torch.inf)], -1)}
        ],
    },
    at=("repeat", "unsqueeze", "masked_fill", "add"),
    explains=("mask.padding-unmasked",),
)
JOINED = Cause(
    "mask.joined-wrongly",
    "A key is blocked only if it is both padding and in the future, so the model reads ahead.",
    "It should be blocked if it is either.",
    "Join masks of kept keys with `&`, and masks of blocked keys with `|`.",
    ways={"": [{"place": lambda mask, heads: mask.masked_fill(~future(*mask.shape[2:]), 0)}]},
    at=("masked_fill", "add"),
    explains=("mask.causal-missing", "mask.not-causal"),
)
QUERY_AXIS = Cause(
    "mask.on-queries",
    "The padding mask blocks queries instead of keys, so real words still attend to padding.",
    "It should fall on the key axis.",
    "Shape it [batch, 1, 1, key].",
    at=("masked_fill", "add"),
    explains=("mask.padding-unmasked",),
)
PADDING_SIDE = Cause(
    "mask.padding-at-the-end-only",
    "The padding mask works only for padding at the end of a row: on the left or in the middle it gets through.",
    "A padded key should be blocked wherever it stands.",
    "Apply the mask key by key, rather than as a length or a test of one column.",
    at=("masked_fill", "add"),
    explains=("mask.padding-unmasked",),
)
WINDOW_LOST = Cause(
    "mask.window-on-one-path",
    "The window holds {with a mask or without one, but not both}.",
    "A window should hide the same keys however the module is called.",
    "Apply the window on every path, also where `is_causal` stands in for the mask.",
    at=("masked_fill", "add"),
    local=True,
)
IGNORED = Cause(
    "mask.ignored",
    "{A mask has no effect}.",
    "A mask should reach the scores of the attention that it is meant for, in every layer.",
    "Pass the mask on, and apply it to the scores before the softmax.",
    at=("softmax",),
    explains=("mask.padding-unmasked", "mask.causal-missing"),
)
UNMASKED = Cause(
    "mask.padding-unmasked",
    "Padding is not masked in {an attention}, so the result depends on how much of it there is.",
    "Every attention over a padded sequence should block its padded keys.",
    "Pass that sequence's padding mask to this attention too.",
    at=IGNORED.at,
)
REPLACED = Cause(
    "mask.replaces-another",
    "{One mask takes the place of another}.",
    "Masks should be combined, so that a key is blocked if any of them blocks it.",
    "Join the masks with `|`, or add them.",
    at=IGNORED.at,
)
MISDIRECTED = Cause(
    "mask.wrong-attention",
    "{A mask falls on another attention than its own}.",
    "The target's masks belong to self-attention; the source's padding belongs to the encoder and to cross-attention.",
    "Pass each attention its own mask.",
    at=IGNORED.at,
    explains=("mask.padding-unmasked", "mask.ignored", "attention.equal-lengths", "unchecked.mask"),
)
PAD_ID = Cause(
    "mask.pad-id",
    "Masks are built by comparing with {another id than the pad id}.",
    "They should hide the id that pads the batches.",
    "Build the masks from the stated pad id.",
)
UNREAD = Cause(
    "unchecked.mask",
    "No encoding of {an argument} acted as a mask, so masking was not checked.",
    "A mask should be boolean, 0 and 1, additive or a list of lengths, over batch, query and key.",
    "Check the attention module alone, or pass `call=` in Python to build the mask in the form that the module wants.",
    "note",
    blocks=True,
)
