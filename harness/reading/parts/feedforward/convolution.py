"""The Conformer's module: a projection and a GLU, a convolution of each feature along the row, a norm, a projection."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor

from ....core.causes import Cause, design
from ....core.compare import EXACT, difference
from ....core.formula import Weights, project, unchanged
from ....core.weights import Slot
from ....tracing.graph import Node
from ..part import Deviation, Found, Part, Sort, unknown
from ..slots import slot_of
from .activation import NAMED, Function, name_of
from .cut import FeedForwardCut, is_depthwise

CONVOLUTION = design("wiring.convolution", "A sublayer convolves each feature along the positions.", at=("conv1d",))
PADDING_CONVOLVED = Cause(
    "mask.padding-convolved",
    "Attention hides the padding, and a convolution over the positions lets it in again.",
    "Padding should change nothing.",
    "Set the padded positions to zero right before the convolution.",
    at=("conv1d",),
)
# Where each norm takes its tensors and its eps.
NORMS = {
    "batch_norm": {"running_mean": 1, "running_var": 2, "weight": 3, "bias": 4, "eps": 7},
    "layer_norm": {"weight": 2, "bias": 3, "eps": 4},
}


@dataclass(frozen=True)
class Convolved:
    before: int = 0  # how many earlier positions it reads
    norm: str = ""
    eps: float = 1e-5
    activation: Function = F.silu

    def __call__(self, weights: Weights, x: Tensor, dropout: float = 0.0) -> Tensor:
        kernel, hidden = weights["kernel.weight"], project(x, weights, "in")
        hidden = F.glu(hidden) if hidden.size(-1) == 2 * len(kernel) else hidden
        padded = F.pad(hidden.mT, (self.before, kernel.size(-1) - 1 - self.before))
        hidden = F.conv1d(padded, kernel, weights.get("kernel.bias"), groups=len(kernel)).mT
        return project(self.activation(self._normed(weights, hidden)), weights, "out")

    def _normed(self, weights: Weights, x: Tensor) -> Tensor:
        if self.norm == "layer_norm":
            x = F.layer_norm(x, x.shape[-1:], eps=self.eps)
        if self.norm == "batch_norm":
            x = (x - weights["norm.running_mean"]) / (weights["norm.running_var"] + self.eps).sqrt()
        return x * weights.get("norm.weight", 1.0) + weights.get("norm.bias", 0.0)


def read_convolution(cut: FeedForwardCut) -> Part:
    first, convolution = cut.firsts[0], next(filter(is_depthwise, cut.core))
    assert cut.last
    norm = next((node for node in cut.core if node.op in NORMS), None)
    slots = first.slots("in") | cut.last.slots("out") | _slots("kernel", convolution, {"weight": 1, "bias": 2})
    slots |= _slots("norm", norm, NORMS[norm.op]) if norm else {}
    weights, size = {role: slot.read() for role, slot in slots.items()}, slots["kernel.weight"].shape[-1]
    is_one_chain = len(cut.firsts) == 1 and first.width in (cut.last.rows.size(-1), 2 * cut.last.rows.size(-1))
    has_statistics = not norm or norm.op != "batch_norm" or "norm.running_mean" in slots
    for form in _forms(norm, size) if is_one_chain and has_statistics else ():
        if (error := difference(form(weights, first.x), cut.last.output)) <= EXACT:
            words = f"a {'causal ' * (form.before == size - 1)}convolution of {size}"
            facts = {"positions": words, "activation": name_of(form.activation)}
            found = Found([Deviation(CONVOLUTION)], slots=slots, facts=facts, error=error)
            return Part(cut, Sort.CONVOLUTION, [(first.source, first.x)], form, found)
    found = unknown("a convolution module of its own", [convolution])
    return Part(cut, Sort.CONVOLUTION, [(first.source, first.x)], found=found)


def _slots(role: str, node: Node, places: dict[str, int]) -> dict[str, Slot]:
    given = {name: node.argument(place, name) for name, place in places.items()}
    return {f"{role}.{name}": slot_of(each) for name, each in given.items() if isinstance(each, Node)}


def _forms(norm: Node | None, size: int) -> Iterator[Convolved]:
    """Its window is centred, or ends at the position itself."""
    plain = Convolved(0, norm.op, norm.argument(NORMS[norm.op]["eps"], "eps", 1e-5)) if norm else Convolved()
    for before in dict.fromkeys([size // 2, (size - 1) // 2, size - 1]):
        yield from (replace(plain, before=before, activation=each) for each in (*NAMED.values(), unchanged))
