"""The configuration objects that a parameter may be asking for: the file's own, or one made of what the code reads."""

import ast
import contextlib
import re
from collections.abc import Callable, Iterator
from inspect import Parameter
from types import SimpleNamespace
from typing import Any

from ..loading.guard import Refused, guarded, run_users_code
from ..loading.program import SECONDS, Program
from ..loading.signs import assigned, callee
from ..meanings import meaning
from .calls import Call, call_of, is_module_class, opened
from .code import Code
from .sites import Site, steps
from .uses import setting

NAMED_SO = re.compile(r"config|conf(?![a-z])|cfg|args|h?params|hyper|settings|opt(ion)?s?$|^hp$|dims$", re.IGNORECASE)


def keys_read(code: Code, name: str) -> tuple[list[str], bool]:
    """What the code reads from a configuration of this name, and whether it does so by subscript."""
    reads = [node for node in _reads(code) if (held := setting(node.value)) == name or _both_named_so(held, name)]
    return list(dict.fromkeys(map(setting, reads))), any(isinstance(node, ast.Subscript) for node in reads)


def _reads(code: Code) -> list[ast.Attribute | ast.Subscript]:
    called = {node.func for node in code.nodes if isinstance(node, ast.Call)}
    nodes = [node for node in code.nodes if isinstance(node, ast.Attribute | ast.Subscript) and node not in called]
    return [node for node in nodes if isinstance(node.ctx, ast.Load) and setting(node)]


def _both_named_so(first: str, second: str) -> bool:
    return bool(NAMED_SO.search(first) and NAMED_SO.search(second))


def configs(owner: Callable[..., Any], parameter: Parameter, code: Code, programs: list[Program]) -> list[Call]:
    """The likeliest first. Empty if the parameter is no configuration."""
    keys, by_subscript = keys_read(code, parameter.name)
    stated = [each for each in (_stated(owner, parameter, code.definitions[0].program),) if each]
    if not (stated or NAMED_SO.search(parameter.name) or len(keys) > 1):
        return []
    own = [each for program in programs for each in _own(program) if _share(each, keys) > 0.5]
    own.sort(key=lambda each: -_share(each, keys))
    fitting = [each for each in own if not by_subscript or each.function is dict or len(own) == 1]
    named = {key: _inner(code, key) or ... for key in keys}
    made_up = Call("dict", dict, named) if by_subscript else Call("SimpleNamespace", SimpleNamespace, named)
    return [*stated, *fitting[:2], made_up]


class Settings(dict[str, Any]):
    """A group of settings, which code may read as keys or as attributes."""

    def __missing__(self, name: str) -> Any:
        """`size` is held under a name that says of what, such as `patch_size`."""
        for key in self:
            if name == "size" and key.endswith("_size"):
                return self[key]
        raise KeyError(name)

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(name) from None


def _inner(code: Code, key: str) -> Call | None:
    """For `config.encoder.layers` and `config.patches["size"]`."""
    reads = [node for node in _reads(code) if setting(node.value) == key and not isinstance(node.value, ast.Name)]
    named: dict[str, Any] = {setting(node): ... for node in reads if NAMED_SO.search(ast.unparse(node.value))}
    if "size" in named:  # it is the size of what the group is named after
        named[f"{key.removesuffix('es')}_size"] = named.pop("size")
    return Call("Settings", Settings, named) if named and not meaning(key) else None


def _share(config: Call, keys: list[str]) -> float:
    return len((config.named | config.defaults).keys() & keys) / max(len(keys), 1)


def _stated(owner: Callable[..., Any], parameter: Parameter, program: Program) -> Call | None:
    """The class that the annotation names, or that a model of transformers names as its `config_class`."""
    annotation = parameter.annotation
    kinds: list[Any] = [annotation] if isinstance(annotation, type) else []
    kinds += [program.value(word) for word in re.findall(r"\w+", annotation)] if isinstance(annotation, str) else []
    kinds += [getattr(owner, "config_class", None)] if parameter.name == "config" else []
    calls = (_of_class(kind) for kind in kinds if kind is not Parameter.empty)
    return next(filter(None, calls), None)


def _of_class(kind: Any) -> Call | None:
    if not isinstance(kind, type) or is_module_class(kind) or kind.__module__ in ("builtins", "typing", "torch"):
        return None
    with contextlib.suppress(Exception, SystemExit, Refused), guarded(SECONDS):
        call = call_of(kind.__name__, kind)
        found = call if call.named or call.defaults else opened(run_users_code(kind))
        return found if isinstance(found, Call) and (found.named or found.defaults) else None
    return None


def _own(program: Program) -> Iterator[Call]:
    """Its classes that are named like configurations, and what it assigns to such names, also inside functions."""
    for name in list(program.binders):
        if NAMED_SO.search(name) and name[:1].isupper() and (call := _of_class(program.value(name))):
            yield call
    for statement in program.statements:
        body = statement.node.body if isinstance(statement.node, ast.FunctionDef) else [statement.node]
        scope = list(steps(statement.file, body))
        for number, step in enumerate(scope):
            for name in step.assigns:
                value = assigned(step.node, name)
                if value and NAMED_SO.search(name) and _is_written_out(value):
                    found = Site(program, scope[:number], step, value, frozenset()).call
                    yield from [found] if found else []


def _is_written_out(value: ast.expr) -> bool:
    is_call = isinstance(value, ast.Call) and (callee(value)[:1].isupper() or callee(value) in ("dict", "parse_args"))
    return is_call or isinstance(value, ast.Dict)
