"""A loop beside the plain argmax loop over the module's own full pass, both under one script."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ...core.case import Case
from ...core.causes import Cause, Finding
from ...tracing.ops import defined_at
from .loop import Layout, Loop, Option, Rows
from .loop_search import Vocabulary
from .passes import NotOffered, Passes
from .script import Head, Script, Scripted

PROMPT, COUNT = 4, 5  # together they fit a context of 8


@dataclass(frozen=True)
class Generation:
    passes: Passes
    head: Head
    vocabulary: Vocabulary
    loop: Loop
    script: Script
    opening: Rows = field(default_factory=list)  # what the loop gave for `case()` under this script, if it has run

    @property
    def has_source(self) -> bool:
        return "memory" in self.passes.whole.widths

    def case(self, length: int = PROMPT, seed: int = 0) -> Case:
        """Prompts of ordinary words or, beside a source, the decoder's first token."""
        batch = self.passes.batch if self.loop.layout.takes_rows else 1
        case = self.passes.case(length, seed, batch).unmasked()
        if self.has_source:
            start = self.vocabulary.start if self.loop.start is None else self.loop.start
            return case.with_inputs(x=torch.full((batch, 1), start))
        words = torch.tensor(self.vocabulary.words)
        return case.with_inputs(x=words[case.x % len(words)])

    def run(self, case: Case, count: int = COUNT, options: Mapping[Option, Any] | None = None) -> Rows:
        self.passes.borrowed.reset()
        with Scripted(self.head, self.script):
            return self.loop(case, count, options)

    def logits(self, case: Case) -> Tensor:
        """Of the next token, as log-probabilities."""
        with Scripted(self.head, self.script):
            output = self.passes.full(self.passes.causal(case))[:, -1]
        return log_probabilities(output)

    def greedy(self, case: Case, count: int = COUNT, context: slice = slice(None)) -> Rows:
        ids = case.x
        for _ in range(count):
            likeliest = self.logits(case.with_inputs(x=ids[:, context])).argmax(-1, keepdim=True)
            ids = torch.cat([ids, likeliest], 1)
        return ids[:, case.sizes.length :].tolist()

    def verified(self, case: Case, rows: Rows) -> Rows:
        """The argmax loop's tokens. If they are `rows`, one causal pass over those shows it."""
        count = max(*map(len, rows), 1)
        if all(len(row) == count and set(row) <= set(self.script.words) for row in rows):
            fed = case.with_inputs(x=torch.cat([case.x, torch.tensor(rows)[:, :-1]], 1))
            with Scripted(self.head, self.script):
                likeliest = self.passes.full(self.passes.causal(fed)).argmax(-1)
            if likeliest[:, -count:].tolist() == rows:
                return rows
        return self.greedy(case, count)

    def sample(self) -> Tensor:
        """Its tokens after fixed prompts, with no script. Shorter rows are filled up with -1."""
        self.passes.borrowed.reset()
        with Scripted(self.head, None):
            rows = self.loop(self.case(), COUNT)
        longest = max(COUNT, *map(len, rows))
        return torch.tensor([row + [-1] * (longest - len(row)) for row in rows])

    def row_by_row(self) -> "Generation":
        return replace(self, loop=replace(self.loop, layout=Layout.ONE_ROW), opening=self.opening[:1])

    def with_script(self, **changes: Any) -> "Generation":
        return replace(self, script=replace(self.script, **changes), opening=[])

    def with_other_words(self) -> "Generation":
        """A fault must show again here, in case a word of the first script meant something to the loop."""
        others = tuple(word for word in self.vocabulary.words if word not in self.script.words)
        return self.with_script(words=others) if others else self

    def fault(self, cause: Cause, evidence: str, detail: str = "") -> Finding:
        function = getattr(self.loop.function, "func", self.loop.function)
        return cause.seen(detail, f"Observed in {self.loop.name}(): {evidence}", [defined_at(function)])

    def needs(self, option: Option) -> str:
        if option not in self.loop.options:
            raise NotOffered(f"{self.loop.name}() has no such argument")
        return self.loop.options[option]


def log_probabilities(output: Tensor) -> Tensor:
    is_distribution = bool((output >= 0).all()) and torch.allclose(output.sum(-1), torch.ones(()).to(output))
    return output.log() if is_distribution else output.log_softmax(-1)


def first(rows: Rows, count: int = COUNT) -> Rows:
    return [row[:count] for row in rows]
