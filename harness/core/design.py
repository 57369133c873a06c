"""A design is a list of stages and the wiring between them: which sum of earlier values feeds each one.

Stage names are the roles that everything else goes by: `attention`, `encoder.0.self`, `decoder.1.cross_norm`,
`decoder.final_norm`. A weight's role is its stage's name and a suffix, as in `encoder.0.self.q.weight`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from .case import Case
from .formula import Attention, Form, Norm, Weights
from .formula import within as within

Mix = dict[str, float]  # a weighted sum of streams and stage outputs, by name


def total(mix: Mix, values: Mapping[str, Tensor]) -> Tensor:
    first, *rest = (values[name] * factor for name, factor in mix.items())
    return sum(rest, first)


@dataclass(frozen=True)
class Stage:
    name: str
    form: Form
    inputs: tuple[Mix, ...]  # query, key and value for attention; otherwise one


@dataclass(frozen=True)
class Design:
    stages: tuple[Stage, ...]
    output: Mix

    @property
    def forms(self) -> dict[str, Form]:
        return {stage.name: stage.form for stage in self.stages}

    @property
    def attentions(self) -> list[Attention]:
        return [stage.form for stage in self.stages if isinstance(stage.form, Attention)]

    def layers(self, side: str) -> list[str]:
        return [name.removesuffix(".ff") for name in self.forms if name.startswith(side) and name.endswith(".ff")]

    def norm_first(self, layer: str) -> bool:
        names = list(self.forms)
        return names.index(f"{layer}.ff_norm") < names.index(f"{layer}.ff")

    def walk(self, case: Case, apply: Callable[[Stage, list[Tensor]], Tensor]) -> Tensor:
        values = dict(case.inputs)
        for stage in self.stages:
            values[stage.name] = apply(stage, [total(mix, values) for mix in stage.inputs])
        return total(self.output, values)

    def __call__(self, weights: Weights, case: Case, dropout: float = 0.0) -> Tensor:
        """The output by the formula. Dropout falls inside each sublayer and, in a layer, on its output."""

        def apply(stage: Stage, inputs: list[Tensor]) -> Tensor:
            form, own = stage.form, within(weights, stage.name)
            if isinstance(form, Norm):
                return form(own, inputs[0])
            if not isinstance(form, Attention):
                return F.dropout(form(own, inputs[0], dropout), dropout)
            output = form(own, inputs, case.bias(form.site), dropout)
            return output if stage.name == "attention" else F.dropout(output, dropout)

        return self.walk(case, apply)


def wire(forms: Mapping[str, Form], norm_first: Callable[[str], bool] = lambda layer: False) -> Design:
    """The standard wiring of layers and stacks: x = norm(x + f(x)), or x = x + f(norm(x)) where the norm is first."""
    stages: list[Stage] = []

    def add(name: str, *inputs: Mix) -> Mix:
        if name not in forms:  # input and final norms are optional
            return inputs[0]
        stages.append(Stage(name, forms[name], inputs))
        return {name: 1.0}

    def side(prefix: str, x: Mix, memory: Mix) -> Mix:
        x = add(f"{prefix}.input_norm", x)
        for name, form in forms.items():
            if name.startswith(prefix) and not isinstance(form, Norm):
                first = norm_first(name.rpartition(".")[0])
                inner = add(f"{name}_norm", x) if first else x
                keys = memory if name.endswith(".cross") else inner
                x = x | (add(name, inner, keys, keys) if isinstance(form, Attention) else add(name, inner))
                x = x if first else add(f"{name}_norm", x)
        return add(f"{prefix}.final_norm", x)

    if any(name.startswith("decoder") for name in forms):
        output = side("decoder", {"x": 1.0}, side("encoder", {"memory": 1.0}, {}))
    else:
        output = side("encoder", {"x": 1.0}, {})
    return Design(tuple(stages), output)
