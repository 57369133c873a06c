"""Gated and plain feed-forwards, and their faults."""

import math

import torch
import torch.nn.functional as F

from .base import HIDDEN, WIDTH, FeedForward, linear
from .entry import fault, sound


@sound(combine=lambda g, u: g * (1 + torch.erf(g / math.sqrt(2))) / 2 * u)
class Geglu(FeedForward):
    """The gate is a GELU."""

    def activate(self, gate):
        return F.gelu(gate)


@sound(combine=lambda g, u: F.gelu(g, approximate="tanh") * u)
class GegluByTanh(FeedForward):
    """The gate is GELU's tanh approximation, written out."""

    def activate(self, gate):
        return 0.5 * gate * (1 + torch.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)))


@sound(matrices=lambda w: (w["gate_up.weight"][:HIDDEN], w["gate_up.weight"][HIDDEN:], w["down.weight"]))
class GateFused(FeedForward):
    """One matrix holds the gate and then the values."""

    def __init__(self):
        super().__init__()
        del self.gate, self.up
        self.gate_up = linear(WIDTH, 2 * HIDDEN)

    def halves(self, both):
        return both.chunk(2, -1)

    def forward(self, x):
        return self.down(self.combine(*self.halves(self.gate_up(x))))


@sound(
    matrices=lambda w: (w["gate_up.weight"][HIDDEN:], w["gate_up.weight"][:HIDDEN], w["down.weight"]),
    combine=lambda g, u: u / (1 + torch.exp(-g)),
)
class GateByGlu(GateFused):
    """`glu` gates the first half by a sigmoid of the second."""

    def forward(self, x):
        return self.down(F.glu(self.gate_up(x)))


@sound(
    matrices=lambda w: (w["gate_up.weight"][::2], w["gate_up.weight"][1::2], w["down.weight"]),
    combine=lambda g, u: F.silu(1.702 * g.where(g < 7, 7)) / 1.702 * (F.hardtanh(u, -7, 7) + 1),
)
class GateClamped(GateFused):
    """As in gpt-oss, gates and values alternate, both are clamped, and the values are raised by one."""

    def halves(self, both):
        return both[..., ::2].clamp(max=7), both[..., 1::2].clamp(-7, 7)

    def combine(self, gate, up):
        return (up + 1) * gate * torch.sigmoid(1.702 * gate)


@sound(matrices=lambda w: (w["up.weight"], w["up.weight"], w["down.weight"]), combine=lambda u, _: (u > 0) * u * u)
class ReluSquared(FeedForward):
    """There is no gate, and the activation is a squared ReLU."""

    def __init__(self):
        super().__init__()
        del self.gate

    def activate(self, up):
        return F.relu(up).square()

    def forward(self, x):
        return self.down(self.activate(self.up(x)))


@sound(combine=lambda u, _: 0.8 * (u.relu() ** 2 + F.elu(u) - u) + 0.5 * u)
class Xielu(ReluSquared):
    """There is no gate, and the activation is xIELU, with fixed coefficients."""

    def activate(self, up):
        return torch.where(up > 0, 0.8 * up * up, 0.8 * (torch.expm1(up.clamp(max=0)) - up)) + 0.5 * up


@fault()
class GateBracketMisplaced(FeedForward):
    """The activation is applied to the product."""

    def combine(self, gate, up):
        return self.activate(gate * up)


@fault()
class GateAdded(FeedForward):
    """The gate is added to the values."""

    def combine(self, gate, up):
        return self.activate(gate) + up


@fault()
class GateTimesItself(FeedForward):
    """The gate's projection is used twice, and that of the values never."""

    def forward(self, x):
        return self.down(self.combine(self.gate(x), self.gate(x)))


@fault()
class SiluDivides(FeedForward):
    """SiLU is written with a division by the sigmoid."""

    def activate(self, gate):
        return gate / torch.sigmoid(gate)


@fault()
class ClampBoundsTheWrongSide(GateClamped):
    """The gate's limit is passed as its minimum, so nearly every gate is the limit."""

    def halves(self, both):
        return both[..., ::2].clamp(7), both[..., 1::2].clamp(-7, 7)
