"""A module's cache, generation loop and loss, each tried against the module's own full pass."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum

from torch import Tensor

from .causes import Finding
from .clause import NotRun
from .needs import Need


class Rule(Enum):
    """One experiment. Each value finishes the sentence "Not exercised: ..."."""

    TOKEN_BY_TOKEN = "the cache, token by token"
    CHUNKS = "the cache, in chunks"
    PADDED_CACHE = "the cache, with padding"
    LONG_CACHE = "the cache, on a long input"
    SECOND_PROMPT = "the cache, on a second prompt"
    GREEDY = "greedy generation"
    LIMIT = "the limit on generation's length"
    END = "generation's end token"
    PADDED_PROMPTS = "generation from padded prompts"
    SECOND_CALL = "a second generation"
    CROP = "generation past the context"
    SAMPLING = "sampling"
    TEMPERATURE = "temperature"
    TOP_K = "top-k"
    TOP_P = "top-p"
    MIN_P = "min-p"
    PENALTY = "the repetition penalty"
    BEAMS = "beam search"
    LOSS = "the loss"
    IGNORED = "the loss with ignored labels"
    MANY_LABELS = "the loss on many tokens"
    LOSS_MASK = "the loss's mask"
    LOSS_GRADIENT = "the loss's gradient"


@dataclass(frozen=True)
class Trial:
    """What the module gave, what its full pass implies, and the cause if the two differ."""

    actual: Tensor
    expected: Tensor
    fault: Finding | None = None
    phrase: str = ""  # what it showed of the module's conventions
    passed: tuple[str, ...] = ()  # the arguments that it gave a value


@dataclass(frozen=True)
class Usage:
    offers: frozenset[Need] = frozenset()
    trials: Mapping[Rule, Trial] = field(default_factory=dict)
    untried: Mapping[Rule, str] = field(default_factory=dict)  # with the reason
    samples: Mapping[str, Callable[[], Tensor]] = field(default_factory=dict)  # results on fixed inputs

    def observed(self, rule: Rule) -> tuple[Tensor, Tensor]:
        """The module's result, and the one that its full pass implies."""
        if rule not in self.trials:
            raise NotRun(self.untried.get(rule, f"it offers no way to try {rule.value}"))
        return self.trials[rule].actual, self.trials[rule].expected
