"""Call a function that stands alone, with arguments that are chosen by their names."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...calling.search import signature_of
from ...core.causes import Finding
from ...core.subject import Subject
from ...tracing.ops import invoke_users_code, leaves

Choices = Mapping[str, Sequence[Any]]  # a pattern for a name: the values to try, where the first match counts
MOST = 200  # calls


@dataclass(frozen=True)
class Alone:
    """A part that holds no weights, and is judged by itself."""

    subject: Subject
    findings: tuple[Finding, ...]
    phrases: tuple[str, ...]


def argument_lists(function: Callable[..., Any], choices: Choices) -> Iterator[dict[str, Any]]:
    """For the required arguments, and for the first one."""
    parameters = list(signature_of(function).values())
    names = [each.name for each in parameters if each.default is each.empty] or [each.name for each in parameters[:1]]
    options = [next((own for pattern, own in choices.items() if re.search(pattern, name, re.I)), ()) for name in names]
    return (dict(zip(names, values, strict=True)) for values in itertools.islice(itertools.product(*options), MOST))


def results_of(function: Callable[..., Any], arguments: Mapping[str, Any]) -> list[Tensor]:
    return list(leaves(invoke_users_code(function, **arguments)))
