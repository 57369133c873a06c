"""The gated feed-forward: down(activation(gate x) * up x)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ....core.causes import Cause, design
from ....core.compare import COARSE, difference
from ....core.formula import Weights, project, unchanged
from ..fit import confirmed, roundest
from ..part import Deviation, Found, Unknown
from .activation import CLAMPED, NAMED, NO_ACTIVATION, SAMPLES, Function, explain_activation, name_of
from .hidden import Hidden

NAMES = {"SiLU": "SwiGLU", "GELU": "GEGLU", "ReLU": "ReGLU", "sigmoid": "GLU", "no activation": "bilinear gate"}

GATED = design("feedforward.gated", "The feed-forward is gated: {one projection scales the other}.")
MISPLACED = Cause(
    "feedforward.gate-misapplied",
    "The gated feed-forward computes {another function of its gate and its up projection}.",
    "It should compute activation(gate) * up.",
    "Apply the activation to the gate alone, then multiply by the other projection.",
    at=("silu", "gelu", "relu", "sigmoid"),
    local=True,
)
SLIPS: dict[str, Callable[[Function, Tensor, Tensor], Tensor]] = {
    "activation(gate * up): the bracket is misplaced": lambda f, gate, up: f(gate * up),
    "activation(gate) + up, a sum for a product": lambda f, gate, up: f(gate) + up,
    "activation(gate + up)": lambda f, gate, up: f(gate + up),
    "activation(gate) * activation(up)": lambda f, gate, up: f(gate) * f(up),
    "activation(activation(gate) * up)": lambda f, gate, up: f(f(gate) * up),
    "activation(gate) * gate, and leaves up unused": lambda f, gate, up: f(gate) * gate,
    "activation(gate), and leaves up unused": lambda f, gate, up: f(gate),
}


@dataclass(frozen=True)
class Gated:
    activation: Function = F.silu
    shift: float = 0.0  # added to `up`
    limit: float = torch.inf  # of `up`, on both sides

    def hidden(self, gate: Tensor, up: Tensor) -> Tensor:
        return self.activation(gate) * (up.clamp(-self.limit, self.limit) + self.shift)

    def __call__(self, weights: Weights, x: Tensor, dropout: float = 0.0) -> Tensor:
        hidden = self.hidden(project(x, weights, "gate"), project(x, weights, "up"))
        return project(F.dropout(hidden, dropout), weights, "out")


def read_gated(hidden: Hidden) -> tuple[Gated, dict[str, Tensor], Found]:
    """Also which of the first projections' units are the gate's, and which are up's."""
    x = hidden.noise()
    y = hidden(x)
    for packing, gate, up in _packings(hidden):
        if explained := _explain(hidden, gate, up, x, y):
            form, found = explained
            name = NAMES.get(name := name_of(form.activation), f"gated {name}")
            found += Found([Deviation(GATED, name)], facts={"activation": name}, conventions={"gate": packing})
            return form, {"gate": gate, "up": up}, found
    for _, gate, up in _packings(hidden):
        for detail, slip, activation in ((*each, function) for each in SLIPS.items() for function in NAMED.values()):
            if (error := difference(slip(activation, x[:, gate], x[:, up]), y)) <= COARSE / 10:
                found = Found([Deviation(MISPLACED, detail, None, hidden.piece.nodes, confirmed(error))])
                return Gated(activation), {"gate": gate, "up": up}, found
    raise Unknown("a gated feed-forward of its own")


def _packings(hidden: Hidden) -> Iterator[tuple[str, Tensor, Tensor]]:
    units, fused = torch.arange(hidden.inputs), len(hidden.layouts) == 1
    for name, (first, second) in ("in halves", units.view(2, -1)), ("alternating", units.view(-1, 2).T):
        yield (f"gate and up {name}" if fused else "apart"), first, second
        yield (f"up and gate {name}" if fused else "apart"), second, first


def _explain(hidden: Hidden, gate: Tensor, up: Tensor, x: Tensor, y: Tensor) -> tuple[Gated, Found] | None:
    """Each factor is sampled with the other held still."""
    at_zero, at_half, far = hidden.at((gate, torch.ones(3)), (up, torch.tensor([0, 0.5, 1e6])))
    slope = (at_half - at_zero) * 2
    shift = roundest(float(at_zero / slope), 1e-9)
    limit = roundest(float(far / slope) - shift, 1e-9)
    values = hidden.at((gate, SAMPLES), (up, torch.full_like(SAMPLES, 0.5))) / (0.5 + shift)
    if not (explained := explain_activation(values, hidden.bounds)):
        return None
    activation, found = explained
    if any(each.cause is NO_ACTIVATION for each in found.deviations):  # the product is not linear even so
        activation, found = unchanged, Found()
    form = Gated(activation, shift, limit if limit < 1e5 else torch.inf)
    actual = replace(form, **{name: value for each in found.faults for name, value in (each.change or {}).items()})
    if difference(actual.hidden(x[:, gate], x[:, up]), y) > COARSE:
        return None
    return form, found + Found([Deviation(CLAMPED, f" at {limit:g}")] * (form.limit < torch.inf))
