"""A generation loop behind one interface: prompts and options in, the new tokens of each row out."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch
from torch import Tensor, nn

from ...calling.channel import Channel
from ...core.case import Case
from ...tracing.ops import Widen, invoke_users_code
from .cache import set_up_cache

Rows = list[list[int]]


class Option(Enum):
    """Each value is the pattern of the names that an argument goes by. The first that fits is taken."""

    BEAMS = r"^(num_|n_)?beams?(_size|_width)?$"
    CONTEXT = r"^(context|ctx|block|window)_?(size|len|length)$|^max_(context|ctx)"
    TEMPERATURE = r"^temp(erature)?$|^tau$"
    TOP_K = r"^(top_?)?k$"
    TOP_P = r"^(top_?|nucleus_?)?p$"
    MIN_P = r"^min_p$"
    PENALTY = r"^rep(etition|eat)?_penalty$"
    SAMPLE = r"^(do_)?sampl(e|ing)$"
    GREEDY = r"^(do_|use_)?greedy$|^deterministic$"
    END = r"^(eos|eot|end|stop)(_|$)(?!prob|str|crit)"
    START = r"(^|_)(bos|sos|start)(_(token|symbol|id|idx|index)|$)"
    PAD = r"^pad(ding)?(_(token|id|idx|index|value)|$)"
    BATCH = r"^batch_size$"
    CACHE = r"^(use_|with_|enable_)?(kv_?)?cache$|^use_(kv|past)"
    LIMIT = r"^max_?(?!batch|time)|new|steps|^(n|num)_(tokens|gen|words|chars)|^n$|len(gth)?$"


class Layout(Enum):
    BATCH = "a batch"
    SEQUENCE_FIRST = "a batch, sequence first"
    ONE_ROW = "one row"
    FLAT = "one row with no batch axis"
    LISTS = "lists of ids"
    LIST = "a list of ids"

    @property
    def takes_rows(self) -> bool:
        return self in (Layout.BATCH, Layout.SEQUENCE_FIRST, Layout.LISTS)


@dataclass(frozen=True)
class Loop:
    name: str
    module: nn.Module
    function: Callable[..., Any]
    prompt: str  # the argument that takes the prompt, or the source
    options: Mapping[Option, str]
    fixed: Mapping[str, Any]  # by argument; the options among them are neutral
    masks: Mapping[str, Channel]
    listed: frozenset[str] = frozenset()  # the arguments that take a list of ids in place of one
    required: frozenset[str] = frozenset()
    unknown: tuple[str, ...] = ()  # the arguments that keep their defaults
    target: str | None = None  # the argument that takes the decoder's first token, beside a source
    layout: Layout = Layout.BATCH
    sets_up: bool = False  # whether the caller must set up the cache
    echoes: bool = False  # whether the result starts with the prompt
    counts_prompt: bool = False  # whether the limit does
    draws: bool = False  # whether it drew a token, even as it was asked to be greedy
    start: int | None = None  # the decoder's first token, where there is a source
    given: Mapping[Option, Any] = field(default_factory=dict)  # what makes it greedy

    @property
    def samples(self) -> bool:
        return self.draws or bool(self.options.keys() & {Option.TEMPERATURE, Option.TOP_K, Option.TOP_P, Option.SAMPLE})

    def __call__(self, case: Case, count: int, options: Mapping[Option, Any] | None = None) -> Rows:
        """Each row's new tokens, where `count` are asked for."""
        rows = self.rows(case, count + self.counts_prompt * case.sizes.length, options)
        starts = [len(row) for row in self.prompts(case)] if self.layout is Layout.LISTS else None
        return [row[self.echoes * (starts[n] if starts else case.sizes.length) :] for n, row in enumerate(rows)]

    def rows(self, case: Case, limit: int, options: Mapping[Option, Any] | None = None) -> Rows:
        chosen = {Option.LIMIT: limit, Option.BATCH: len(case.x), **self.given, **(options or {})}
        values = {self.options[option]: value for option, value in chosen.items() if option in self.options}
        values = {**self.fixed, **values}
        values |= {name: [values[name]] for name in self.listed if values.get(name) is not None}
        values |= {
            name: _as_given(channel, case)
            for name, channel in self.masks.items()
            if channel.is_needed(case) or name in self.required
        }
        values |= {self.target: self._laid_out(case.x)} if self.target else {}
        source = self._listed(case) if self.layout in (Layout.LISTS, Layout.LIST) else self._laid_out(_source(case))
        if self.sets_up:
            set_up_cache(self.module, len(case.x), case.sizes.length + limit + 1)
        with Widen(), torch.no_grad():
            result = invoke_users_code(self.function, **{self.prompt: source}, **values)
            return _parsed(invoke_users_code(_exhausted, result), len(case.x), self.layout)

    def prompts(self, case: Case) -> Rows:
        """The rows of `x` without their padding."""
        return _unpadded(case, "x")

    def _listed(self, case: Case) -> Rows | list[int]:
        rows = _unpadded(case, "memory" if "memory" in case.inputs else "x")
        return rows if self.layout is Layout.LISTS else rows[0]

    def _laid_out(self, tensor: Tensor) -> Tensor:
        if self.layout is Layout.FLAT:
            return tensor[0].clone()
        tensor = tensor.transpose(0, 1) if self.layout is Layout.SEQUENCE_FIRST else tensor
        return tensor.clone(memory_format=torch.contiguous_format)


def _source(case: Case) -> Tensor:
    return case.inputs.get("memory", case.x)


def _unpadded(case: Case, stream: str) -> Rows:
    ids = case.inputs[stream]
    padding = case.padding.get(stream, torch.zeros(ids.shape[:2], dtype=torch.bool))
    return [row[~hidden].tolist() for row, hidden in zip(ids, padding, strict=True)]


def _as_given(channel: Channel, case: Case) -> Tensor:
    """Loops count and extend a [batch, key] mask, so it comes as whole numbers, as a tokeniser gives it."""
    mask = channel(case.with_masks(case.padding))
    return mask.long() if channel.axes == "b k" and "attend" in channel.code else mask


@dataclass(frozen=True)
class Stream:
    items: list[Any]


def _exhausted(result: Any) -> Any:
    """What an iterator yields or, if it yields nothing, what it returns."""
    if not isinstance(result, Iterator):
        return result
    items = []
    while True:
        try:
            items.append(_ids(next(result)))
        except StopIteration as stop:
            return Stream(items) if items or stop.value is None else stop.value


def _ids(result: Any) -> Any:
    """The token ids in a result, as an int or nested lists. Scores or statistics may come with them."""
    if isinstance(result, Mapping):
        return _ids(next(iter(result.values())))
    if isinstance(result, tuple):
        return _ids(next(each for each in result if not isinstance(each, float)))
    if isinstance(result, list):
        return [_ids(each) for each in result]
    return result.tolist() if hasattr(result, "tolist") else result


def _parsed(result: Any, batch: int, layout: Layout) -> Rows:
    if isinstance(result, Stream):
        steps = [torch.tensor(each).reshape(batch, -1) for each in result.items]
        grows = len(steps) > 1 and steps[1].shape[1] > steps[0].shape[1]  # each item is the whole sequence so far
        rows = steps[-1].tolist() if grows else torch.cat([torch.zeros(batch, 0).long(), *steps], 1).tolist()
    else:
        ids = _ids(result)
        rows = ids if ids and isinstance(ids[0], list) else [ids]
        if len(rows) != batch or (layout is Layout.SEQUENCE_FIRST and len(rows[0]) == batch):
            rows = [list(row) for row in zip(*rows, strict=True)]
    if len(rows) != batch or not all(type(each) is int for row in rows for each in row):
        raise TypeError(f"it does not return {batch} rows of token ids")
    return list(rows)


def is_list(parameter: inspect.Parameter) -> bool:
    annotation = str(parameter.annotation).lower()
    return parameter.name.endswith(("ids", "tokens")) or any(each in annotation for each in ("list", "tuple"))
