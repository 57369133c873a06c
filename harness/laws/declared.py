"""What an argument's name promises. A name may state an intent, and nothing else."""

import re
from collections.abc import Callable
from inspect import Parameter

import torch
from torch import Tensor, nn

from ..calling.names import BOUNDS, DOCUMENT_IDS
from ..core.causes import Cause
from ..core.subject import Subject

CAUSAL = re.compile(
    r"((use|is|apply|with|tgt|tgt_is|self)_)?(causal|autoregressive)(_(mask|attention|attn))?"
).fullmatch
PATH = re.compile(
    r"(need|return|output|get)_(attn|attention|weights|scores|probs)\w*|(use|enable)_(flash|sdpa?|fused|fast)\w*"
).fullmatch
CACHE = re.compile("use_cache").fullmatch
POSITIONS = re.compile(r"position_ids|positions|pos_ids|input_pos").fullmatch
LONGEST = re.compile(r"max_seq_?len(_[qk])?").fullmatch

NOT_CAUSAL = Cause(
    "declared.causal-ignored",
    "{It is said to be causal}, and yet an output depends on later positions.",
    "What is declared causal should hide the future on every path.",
    "Apply the causal mask on each branch, also where a fused kernel would have done so.",
    explains=("mask.causal-missing",),
)
OTHER_RESULT = Cause(
    "declared.path-differs",
    "{A flag that only picks a path} changes the result.",
    "Both paths should compute the same.",
    "Compare the two branches' masks and scales.",
)
DOCUMENTS_MIX = Cause(
    "declared.documents-mix",
    "Packed documents see one another, though {an argument} tells them apart.",
    "A packed document should owe nothing to its neighbours.",
    "Let a query see only the keys of its own document.",
)
PACKS_ONLY_BARE = Cause(
    "declared.packing-has-conditions",
    "Positions that restart keep packed documents apart, but not {with a mask or a cache}.",
    "That may be documented, as it is in transformers. Otherwise the documents see one another without a word.",
    "With packed rows, pass neither.",
    "note",
)


def flags(subject: Subject, named: Callable[[str], object]) -> list[str]:
    """Its Boolean options of such a name."""
    return [name for name, each in subject.options.items() if named(name) and _may_be_boolean(each)]


def _may_be_boolean(parameter: Parameter) -> bool:
    if parameter.default in (None, parameter.empty):  # `causal_mask=None` takes a tensor
        return "bool" in str(parameter.annotation) or "mask" not in parameter.name
    return type(parameter.default) is bool


def says_it_is_causal(subject: Subject) -> bool:
    """By its attributes. One that takes a mask may leave that to its caller."""
    said = [value for each in subject.module.modules() for value in _causal_attributes(each)]
    takes_masks = subject.padded or subject.paired or any("mask" in name for name in subject.options)
    return bool(said) and all(said) and not takes_masks and len(subject.widths) == 1


def _causal_attributes(module: nn.Module) -> list[bool]:
    return [value for name, value in vars(module).items() if CAUSAL(name) and type(value) is bool]


def packings(subject: Subject, first: int, length: int) -> list[dict[str, Tensor | int]]:
    """Each way to tell it that one row holds two documents, of which the `first` has so many positions."""
    ids = (torch.arange(length) >= first).long()[None]
    ways: list[dict[str, Tensor | int]] = [{name: ids} for name in subject.options if DOCUMENT_IDS(name)]
    if bounds := list(filter(BOUNDS, subject.options)):
        way: dict[str, Tensor | int] = dict.fromkeys(bounds, torch.tensor([0, first, length], dtype=torch.int32))
        ways.append(way | dict.fromkeys(filter(LONGEST, subject.options), max(first, length - first)))
    return ways


def restarting(subject: Subject, first: int, length: int) -> dict[str, Tensor]:
    """Positions that begin again with the second document, if it takes any."""
    if length <= first:
        return {}
    positions = torch.cat([torch.arange(first), torch.arange(length - first)])[None]
    return dict.fromkeys(filter(POSITIONS, subject.options), positions)
