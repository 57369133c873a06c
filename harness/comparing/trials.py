"""The calls on which two modules are compared, in the canonical convention: batch first, and True for blocked."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..calling.convention import Convention
from ..calling.hints import stated_pad_ids
from ..core.case import SIDES, Case, Sizes, blocked, draw_padding, draw_pairs, future
from ..reading.parts.attention.mask import is_causal
from .side import Side

MASKS = {
    "padding.x": "padding mask",
    "padding.memory": "source padding mask",
    "pairs.self": "self-attention mask",
    "pairs.cross": "cross-attention mask",
    "pairs.source": "encoder mask",
}
INPUTS = {"x": "input", "memory": "memory input", "value": "value input"}
WHERE = {"source": "encoder", "cross": "cross-attention"}
LONG = 37, 41
PLAIN, LONGEST, EXAMPLE = "no mask", "the longest row", "the example"


@dataclass(frozen=True)
class Trial:
    name: str
    case: Case
    layers: bool = False  # from vectors to vectors, without a model's embeddings and head
    staged: bool = False  # whether each stage's result is kept
    slack: float = 1.0  # how much these inputs magnify rounding
    gradients: bool = True
    only: str = ""  # where two arguments take the source's padding: the site of the one that is given
    headless: bool = False  # up to the last layer's result
    training: bool = False  # in training mode, with dropout switched off
    sketched: bool = False  # whether only a sketch of the output is kept
    given: bool = False  # whether it is the user's own call
    logits: int = 0  # how many of them are compared, if not all

    def copy(self) -> Case:
        """A module may write to its inputs."""
        return self.case.map_inputs(torch.clone)


def masks_in(case: Case) -> list[str]:
    return [*(f"padding.{stream}" for stream in case.padding), *(f"pairs.{site}" for site in case.pairs)]


def source_padding_sites(convention: Convention) -> list[str]:
    return sorted({each.site for each in convention.channels.values() if each.padding and each.site != "self"})


def spread(case: Case, streams: Mapping[str, int]) -> Case:
    """For an attention that takes more inputs than the case has: its keys are its queries, and its values its keys."""
    if "memory" in streams and "memory" not in case.inputs:
        padding, pairs = dict.fromkeys(case.padding, "memory"), dict.fromkeys(case.pairs, "cross")
        case = case.with_inputs(memory=case.x).with_masks(_moved(case.padding, padding), _moved(case.pairs, pairs))
    return case.with_inputs(value=case.inputs["memory"]) if "value" in {*streams} - {*case.inputs} else case


def _moved(masks: dict[str, Tensor], to: dict[str, str]) -> dict[str, Tensor]:
    return {to[key]: mask for key, mask in masks.items()}


@dataclass(frozen=True)
class Plan:
    convention: Convention
    masks: Sequence[str]
    sides: Sequence[str]  # where it allows padding
    pad_id: int

    def trials(self) -> Iterator[Trial]:
        convention, plain = self.convention, self.convention.case()
        yield Trial(PLAIN, plain, staged=True)
        for mask in self.masks:
            yield Trial(f"the {MASKS[mask]}", self.masked([mask]))
            if mask.startswith("padding") and len(self.sides) > 1:
                yield Trial(f"the {MASKS[mask]} with gaps", self.masked([mask], self.sides))
        if len(sites := source_padding_sites(convention)) > 1:  # one of them may stand in for the other
            case = self.masked(["padding.memory"])
            yield from (Trial(f"source padding for the {WHERE[site]} alone", case, only=site) for site in sites)
        if "pairs.self" in self.masks:
            yield Trial("a causal mask", plain.with_masks(pairs={"self": future(*[plain.sizes.length] * 2)}))
        if self.masks:
            yield Trial("all masks", self.masked(self.masks), staged=True)
        if unmasked := [stream for stream in convention.tokens if f"padding.{stream}" not in self.masks]:
            yield Trial("special ids", plain.with_inputs(**{each: self._special(plain, each) for each in unmasked}))
        if not convention.tokens:
            yield Trial("large inputs", plain.map_inputs(lambda x: x * 100), slack=1000, gradients=False)

    def long_rows(self) -> Iterator[Trial]:
        """The first of these that the module accepts is recorded."""
        sizes = self.convention.sizes
        for lengths in LONG, (LONG[0], LONG[0]), (sizes.length, LONG[1]), (sizes.length, sizes.memory_length):
            yield Trial("one long row", self.convention.case(3, Sizes(1, *lengths)), slack=10, gradients=False)

    def longest_rows(self, lengths: Sequence[int]) -> Iterator[Trial]:
        """Likewise. The rounding of a float32 frequency grows with the position."""
        for length in () if "x" in self.convention.shapes else lengths:
            case = self.convention.case(4, Sizes(1, length, length))
            yield Trial(LONGEST, case, slack=100, gradients=False, sketched=True)

    def in_training(self) -> Iterator[Trial]:
        yield Trial("training mode", self.convention.case(), gradients=False, training=True)
        if self.masks:
            yield Trial("all masks in training mode", self.masked(self.masks), gradients=False, training=True)

    def on_itself(self) -> "Plan":
        """For an attention: one tensor as query, key and value."""
        own = {"padding.memory": "padding.x", "pairs.cross": "pairs.self"}
        convention = replace(self.convention, widths={"x": self.convention.widths["x"]})
        return replace(self, convention=convention, masks=[own[mask] for mask in self.masks if mask in own])

    def masked(self, masks: Sequence[str], sides: Sequence[str] = ("right",)) -> Case:
        """No query is left without a key, even in a causal module."""
        case, generator = self.convention.case(1), torch.Generator().manual_seed(0)
        sizes, named = case.sizes, [mask.split(".") for mask in masks]
        for stream in (key for sort, key in named if sort == "padding"):
            mask = draw_padding(sizes.batch, sizes.of(stream), sides, generator)
            case = case.with_masks(case.padding | {stream: mask})
            if stream in self.convention.tokens:
                case = case.with_inputs(**{stream: case.inputs[stream].masked_fill(mask, self._pad_id(stream))})
        for site in (key for sort, key in named if sort == "pairs"):
            hidden = blocked(case.bias(site))[:, 0]
            pairs = draw_pairs(hidden | future(*hidden.shape[1:]), generator)
            case = case.with_masks(case.padding, case.pairs | {site: pairs})
        return case

    def _pad_id(self, stream: str) -> int:
        return self.convention.pad_ids.get(stream, self.pad_id) % self.convention.widths[stream]

    def _special(self, case: Case, stream: str) -> Tensor:
        """Ids that a model may take for padding without saying so."""
        ids, count = case.inputs[stream].clone(), self.convention.widths[stream]
        ids[:, 1:-1:2] = self._pad_id(stream)
        ids[:, 2] = torch.tensor([*self.convention.special, *range(len(ids))][: len(ids)]) % count
        ids[:, -1] = count - 1
        return ids


def plan_for(side: Side) -> Plan:
    """A causal module has no key for a query that is padded on the left."""
    masks, own = side.analysis.masks, [part for part in side.reading.attentions if "x" in part.sources[1][0].streams]
    causal = not (masks and masks.heard) or any(map(is_causal, own))
    sides = ["right"] if side.takes_lengths else [each for each in SIDES if not (causal and each == "left")]
    pad_id = [*stated_pad_ids(side.borrowed.module, side.analysis.hints), 0][0]
    return Plan(side.convention, [mask for mask in MASKS if mask in side.masks], sides, pad_id)


def trials_of(side: Side, plan: Plan, lengths: Sequence[int]) -> Iterator[Trial]:
    widths = plan.convention.widths
    if side.is_by_example:
        yield Trial(EXAMPLE, side.convention.case(), given=True)
        yield Trial(f"{EXAMPLE} in training mode", side.convention.case(), gradients=False, training=True, given=True)
        return
    yield from plan.trials()
    if side.given:
        yield Trial(EXAMPLE, side.given.case(), slack=100, gradients=False, given=True)
    if side.reading.kind == "attention" and len(widths) > 1 == len({*widths.values()}):
        yield from (replace(each, name=f"self-attention with {each.name}") for each in plan.on_itself().trials())
    if side.has_ends:  # no float32 table stands before the layers here, so they are compared exactly
        vectors = replace(plan.convention, widths=side.reading.widths, tokens=(), shapes={})
        for trial in replace(plan, convention=vectors).trials():
            if trial.staged or trial.slack > 1:
                yield replace(trial, name=f"the layers alone with {trial.name}", layers=True)
    yield from plan.in_training()
    yield from plan.longest_rows(lengths)
