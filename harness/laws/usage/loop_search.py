"""Find a module's generation loops, and what their arguments mean."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from ...calling.channel import ATTEND, Channel
from ...calling.convention import SEQUENCE_FIRST
from ...calling.hints import Hints
from ...core.clause import NotRun
from . import names
from .loop import Layout, Loop, Option, is_list
from .passes import Passes

GENERATES = names.pattern(r"^(stream_|batch_)?(generate|sample|translate)(_(?!.*mask)\w+)?$|greedy|^beam_")
MODULE = names.pattern(r"model|module|^(self|net|m|lm|gpt|transformer|decoder)$")
SPECIAL = names.pattern(r"(^|_)(eos|eot|bos|sos|pad|unk|end|start|stop|sep|cls|mask)(_|$)")
END = names.pattern(r"(^|_)(eos|eot|end)(_(token|symbol|id|idx|index)|$)")
# Settings of a `generation_config` that change the likeliest token on purpose.
STEERING = names.pattern(r"^forced_|suppress|^bad_words|no_repeat|^min_(length|new)|^max_length$")
USUAL = {
    Option.LIMIT: "max_new_tokens",
    Option.SAMPLE: "do_sample",
    Option.TEMPERATURE: "temperature",
    Option.TOP_K: "top_k",
    Option.TOP_P: "top_p",
    Option.PENALTY: "repetition_penalty",
    Option.BEAMS: "num_beams",
    Option.END: "eos_token_id",
    Option.PAD: "pad_token_id",
}


@dataclass(frozen=True)
class Vocabulary:
    size: int
    words: tuple[int, ...]  # ids that mean nothing special to the module or its loop
    start: int
    end: int
    pad: int
    ends: tuple[int, ...]  # the ids that they call an end token


def loops_of(passes: Passes, hints: Hints) -> dict[str, Callable[..., Any]]:
    module = passes.borrowed.module
    if hints.generate:
        first = next(iter(names.named_parameters(hints.generate)), "")
        name = getattr(hints.generate, "__name__", "generate").replace("<lambda>", "generate")
        return {name: partial(hints.generate, module) if MODULE(first) else hints.generate}
    found = {name: getattr(module, name) for name in names.methods(module, GENERATES)}
    # A helper such as `sample(logits)` is no loop, and neither is the serving interface beside a `generate`.
    loops = {name: each for name, each in found.items() if not name.startswith("generate_") or "generate" not in found}
    return {name: each for name, each in loops.items() if not re.search("logit|prob", str(inspect.signature(each))[:9])}


def vocabulary_of(passes: Passes, function: Callable[..., Any], size: int) -> Vocabulary:
    plain = inspect.unwrap(getattr(function, "func", function))
    defaults = [(name, parameter.default) for name, parameter in names.named_parameters(function).items()]
    known = [*defaults, *passes.numbers, *getattr(plain, "__globals__", {}).items()]
    special = [(name, value) for name, value in known if type(value) is int and SPECIAL(name) and 0 <= value < size]
    taken = {*passes.whole.special, *(value for _, value in special)}
    ids = [each for each in range(3, min(size - 1, passes.whole.widths["x"], 64)) if each not in taken]
    if len(ids) < 7:
        raise NotRun("its vocabulary is too small to script")
    ends = tuple(dict.fromkeys(value for name, value in special if END(name)))
    pads = [*passes.whole.pad_ids.values(), *(value for name, value in special if "pad" in name.lower()), ids[2]]
    return Vocabulary(size, tuple(ids[3:27]), ids[0], ids[1], pads[0], ends)


def readings(passes: Passes, name: str, function: Callable[..., Any], vocabulary: Vocabulary) -> Iterator[Loop]:
    """Each way in which the loop may want to be called, the likeliest first."""
    loop = _by_names(passes, name, function, vocabulary)
    parameter = names.named_parameters(function)[loop.prompt]
    layouts = list(Layout)
    if passes.whole.layout == SEQUENCE_FIRST:
        layouts.insert(0, layouts.pop(1))
    else:
        layouts.remove(Layout.SEQUENCE_FIRST)
    if "list" in str(parameter.annotation).lower():
        layouts.sort(key=lambda layout: layout not in (Layout.LISTS, Layout.LIST))
    needs_set_up = [False, True] if names.methods(loop.module, names.SET_UP) else [False]
    for layout in layouts:
        for sets_up in needs_set_up:
            yield replace(loop, layout=layout, sets_up=sets_up)


def _by_names(passes: Passes, name: str, function: Callable[..., Any], vocabulary: Vocabulary) -> Loop:
    module, parameters = passes.borrowed.module, names.named_parameters(function)
    if not parameters:
        raise NotRun("it takes no prompt")
    prompt = next(iter(parameters))
    del parameters[prompt]
    options = _options(parameters)
    required = frozenset(each for each, parameter in parameters.items() if parameter.default is parameter.empty)
    fixed = {each: _filler(parameters[each]) for each in required}
    mask_names = [each for each in parameters if "mask" in each]
    if "generation_config" in parameters:  # it takes that object's fields as keywords
        settings = getattr(getattr(module, "generation_config", None), "__dict__", {})
        options = {option: each for option, each in USUAL.items() if each in settings} | options
        fixed |= dict.fromkeys(filter(STEERING, settings))
        mask_names.append("attention_mask")
    for option, value in _neutral(passes, vocabulary).items():
        if option in options and not _keeps_default(option, parameters.get(options[option])):
            fixed[options[option]] = value
    masks = _masks(passes, mask_names)
    return Loop(
        name,
        module,
        function,
        prompt,
        options,
        fixed,
        masks,
        listed=frozenset(each for each, p in parameters.items() if each == options.get(Option.END) and is_list(p)),
        required=required,
        unknown=tuple(each for each in parameters if each not in {*options.values(), *masks, *fixed}),
        target=next((each for each in required if passes.whole.streams.get(each) == "x"), None),
    )


def _options(parameters: Mapping[str, inspect.Parameter]) -> dict[Option, str]:
    options: dict[Option, str] = {}
    for name in sorted(parameters, key=lambda name: "new" not in name):
        option = next((option for option in Option if re.search(option.value, name)), None)
        fits = option in (Option.SAMPLE, Option.GREEDY) or (option is Option.CACHE) == names.is_flag(parameters[name])
        if option and fits and "mask" not in name:
            options.setdefault(option, name)
    return options


def _keeps_default(option: Option, parameter: inspect.Parameter | None) -> bool:
    """None switches a filter off, and a loop knows its own tokens and context best."""
    if parameter is None or parameter.default is parameter.empty or option in (Option.PAD, Option.CACHE):
        return False
    return parameter.default is None or option in (Option.START, Option.END, Option.CONTEXT)


def _neutral(passes: Passes, vocabulary: Vocabulary) -> dict[Option, Any]:
    """The values that leave the model's own distribution as it is."""
    return {
        Option.TEMPERATURE: 1.0,
        Option.TOP_K: vocabulary.size,
        Option.TOP_P: 1.0,
        Option.MIN_P: 0.0,
        Option.PENALTY: 1.0,
        Option.BEAMS: 1,
        Option.CACHE: True,
        Option.CONTEXT: passes.context or 64,
        Option.START: vocabulary.start,
        Option.END: vocabulary.end,
        Option.PAD: vocabulary.pad,
    }


def _filler(parameter: inspect.Parameter) -> Any:
    if parameter.name == "device":
        return torch.device("cpu")
    return False if names.is_flag(parameter) else None


def _masks(passes: Passes, arguments: list[str]) -> dict[str, Channel]:
    """Those that mean what the same argument of `forward` means, or else the first source mask's meaning."""
    channels = passes.whole.channels
    site = "source" if "memory" in passes.whole.widths else "self"
    own = [each for each in channels.values() if each.padding and each.site == site]
    usual = [Channel(site, "b k", ATTEND, padding=True)]
    masks = {name: [channels[name]] if name in channels else usual * (name == "attention_mask") for name in arguments}
    return {name: found[0] for name, found in masks.items() if found} or dict(zip(arguments, own[:1], strict=False))
