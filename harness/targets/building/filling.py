"""Choose the arguments that are no sizes: configurations, ready-made parts, and those whose name says nothing."""

import ast
import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from inspect import Parameter
from typing import Any

from ..loading.project import Project
from ..loading.signs import callee
from ..meanings import meaning
from .calls import Call, call_of, calls_in, changed, is_module_class, parameters, settings
from .code import Code, reach
from .configs import configs
from .guesses import guesses

DEEPEST = 4  # parts within parts


@dataclass(frozen=True)
class Filling:
    call: Call  # only sizes are still open
    guessed: dict[str, Any] = field(default_factory=dict)  # the values that are blind guesses


def fillings(project: Project, call: Call, classes: Mapping[str, type], known: Mapping[str, str]) -> Iterator[Filling]:
    """The likeliest first. `classes` may serve as parts, and `known` has the meanings that were read from use."""
    for whole in _with_objects(project, _with_forwarded(project, call), classes, DEEPEST):
        open_ = [name for name, value in settings(whole.call) if value is ... and not (meaning(name) or name in known)]
        code = reach(project, *(each.function for each in calls_in(whole.call)))
        options = {name: guesses(name, _annotation(name, whole.call), code) for name in open_}
        for values in _nearest_first(list(options.values())):
            chosen = dict(zip(options, values, strict=True))
            yield Filling(_given(whole.call, chosen), whole.guessed | chosen)


def with_ids(call: Call) -> Call:
    """`pad_idx=None` is sometimes a default that does not work."""
    unset = {name: ... for name, value in call.defaults.items() if value is None and meaning(name) in ("pad", "token")}
    return replace(call, named=call.named | unset, defaults={k: v for k, v in call.defaults.items() if k not in unset})


def _given(call: Call, chosen: Mapping[str, Any]) -> Call:
    return changed(call, lambda name, value, _: chosen.get(name, ...) if value is ... else value)


def _nearest_first(options: list[list[Any]]) -> Iterator[list[Any]]:
    """Every name at its first option, then all at their second, then each other option alone, and then in pairs."""
    others = [(index, value) for index, values in enumerate(options) for value in values[1:]]
    seconds = {index: values[1] for index, values in enumerate(options) if len(values) > 1}
    pairs = (dict(pair) for pair in itertools.combinations(others, 2) if pair[0][0] != pair[1][0])
    for moved in itertools.chain([{}], [seconds] * (len(seconds) > 1), (dict([each]) for each in others), pairs):
        yield [moved.get(index, values[0]) for index, values in enumerate(options)]


def _annotation(name: str, call: Call) -> str:
    owners = (each.function for each in calls_in(call) if name in each.named and _has(each.function, name))
    return next((str(parameters(each)[name].annotation) for each in owners), "")


def _has(function: Any, name: str) -> bool:
    try:
        return name in parameters(function)
    except ValueError:  # a class written in C
        return False


def _with_objects(project: Project, call: Call, classes: Mapping[str, type], depth: int) -> Iterator[Filling]:
    """Each open argument that is a configuration or a part, filled. Only the first of them is varied."""
    code = reach(project, call.function)
    choices: dict[str, list[Filling]] = {}
    unset = {name: ... for name, value in call.defaults.items() if value is None and name in ("config", "cfg")}
    for name, value in (call.named | unset).items():
        if isinstance(value, Call) and not value.is_config:
            choices[name] = list(itertools.islice(_with_objects(project, value, classes, depth), 1))
        elif value is ... and code.definitions and depth and not meaning(name) and _has(call.function, name):
            parameter = parameters(call.function)[name]
            found = [Filling(each) for each in configs(call.function, parameter, code, [*project.programs.values()])]
            parts = [call_of(key, classes[key]) for key in _parts(call, parameter, classes)]
            inner = [next(_with_objects(project, each, classes, depth - 1)) for each in parts]
            choices[name] = [replace(each, guessed={name: each.call} | each.guessed) for each in inner] or found
    choices = {name: found for name, found in choices.items() if found}
    for number in range(max(map(len, choices.values()), default=1)):
        picks = {name: found[min(number, len(found) - 1)] for name, found in choices.items()}
        named = call.named | {name: each.call for name, each in picks.items()}
        untouched = all(named[name] is call.named.get(name) for name in picks)  # then it stays shared, if it was
        guessed = {name: value for each in picks.values() for name, value in each.guessed.items()}
        defaults = {name: value for name, value in call.defaults.items() if name not in named}
        yield Filling(call if untouched else replace(call, named=named, defaults=defaults), guessed)


def _parts(call: Call, parameter: Parameter, classes: Mapping[str, type]) -> list[str]:
    """The classes that its annotation or its name points to: `layer` in `Encoder` is an `EncoderLayer`."""
    plain = parameter.name.lower().replace("_", "").replace("attn", "attention").removeprefix("self")
    others = [name for name, each in classes.items() if each is not call.function]
    annotated = [name for name in others if name in re.findall(r"\w+", str(parameter.annotation))]
    exact = [name for name in others if name.lower() in (plain, f"{call.name.lower()}{plain}")]
    return (annotated or exact or [name for name in reversed(others) if name.lower().endswith(plain)])[:2]


def _with_forwarded(project: Project, call: Call) -> Call:
    """`**block_args` gets what the class that receives them requires, and may change its default sizes."""
    code: Code = reach(project, call.function)
    starred = [name for name, each in parameters(call.function).items() if each.kind is Parameter.VAR_KEYWORD]
    classes = {name: value for _, name, value in code.globals() if is_module_class(value)}
    own = code.definitions[0].statement.nodes if code.definitions and starred else []
    for node in own:
        if isinstance(node, ast.Call) and callee(node) in classes:
            given = [each.arg or ast.unparse(each.value) for each in node.keywords]
            inner = call_of("", classes[callee(node)], *[None] * len(node.args), **dict.fromkeys(given))
            if starred[0] in given or (_is_merged(starred[0], own) and any(not each.arg for each in node.keywords)):
                required = {name: value for name, value in inner.named.items() if value is ...}
                sizes = {
                    name: value for name, value in inner.defaults.items() if meaning(name) and name not in call.named
                }
                call = replace(call, named=required | call.named, defaults=sizes | call.defaults)
    return call


def _is_merged(name: str, nodes: list[ast.AST]) -> bool:
    """As in `options.update(kwargs)`."""
    return any(isinstance(node, ast.Call) and ast.unparse(node).endswith(f".update({name})") for node in nodes)
