"""Norms and their faults."""

import torch
import torch.nn.functional as F
from torch import nn

from .base import EPS, Norm
from .entry import fault, sound
from .reference import rms


def centred(x):
    return x - x.mean(-1, keepdim=True)


@sound()
class RmsByTorch(Norm):
    """torch's own operator normalises."""

    def forward(self, x):
        return F.rms_norm(x, self.weight.shape, self.weight, EPS)


@sound(tolerance=1e-6)
class RmsInFloat32(Norm):
    """The input is normalised in float32, and cast back before the gain."""

    def normalise(self, x):
        return super().normalise(x.float()).type_as(x)


@sound(output=lambda w, x: rms(x) + rms(x, w["weight"]))
class OnePlusGain(Norm):
    """The gain is stored as its difference from one."""

    def __init__(self, width):
        super().__init__(width)
        nn.init.zeros_(self.weight)

    def forward(self, x):
        return self.normalise(x) * (1 + self.weight)


@sound(output=lambda w, x: rms(centred(x), 1 + w["weight"]))
class LayerNormOnePlusGain(OnePlusGain):
    """A LayerNorm's gain is stored as its difference from one."""

    def forward(self, x):
        return F.layer_norm(x, self.weight.shape, self.weight + 1, eps=EPS)


@sound(output=lambda w, x: rms(x))
class NoGain(Norm):
    """The norm has no parameter."""

    def __init__(self, width):
        super().__init__(width)
        del self.weight

    def forward(self, x):
        return self.normalise(x)


@sound(output=lambda w, x: rms(centred(x)))
class LayerNormNoGain(NoGain):
    """The norm is a LayerNorm with no parameter."""

    def normalise(self, x):
        return F.layer_norm(x, x.shape[-1:], eps=EPS)


@fault("mosaicml/llm-foundry/issues/371")
class RmsDividedByRsqrt(Norm):
    """The input is divided by the reciprocal root."""

    def normalise(self, x):
        return x / torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + EPS)


@fault()
class RmsWithoutRoot(Norm):
    """The input is divided by its mean square."""

    def normalise(self, x):
        return x / (x.pow(2).mean(-1, keepdim=True) + EPS)


@fault()
class RmsSquaresTheMean(Norm):
    """The mean is taken before the square."""

    def normalise(self, x):
        return x * torch.rsqrt(x.mean(-1, keepdim=True).pow(2) + EPS)


@fault("keras-team/keras/pull/22393")
class RmsByVariance(Norm):
    """The input is divided by its standard deviation, though it is not centred."""

    def normalise(self, x):
        return x * torch.rsqrt(x.var(-1, keepdim=True, correction=0) + EPS)


@fault("kyegomez/zeta/issues/180")
class RmsOverPositions(Norm):
    """The mean square is taken over the positions."""

    def normalise(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-2, keepdim=True) + EPS)


@fault()
class RmsOverEverything(Norm):
    """The mean square has no axis, and is taken over the whole batch."""

    def normalise(self, x):
        return x * torch.rsqrt(x.pow(2).mean() + EPS)


@fault()
class GainUnused(Norm):
    """The gain is a parameter that is never applied."""

    def forward(self, x):
        return self.normalise(x)


@fault()
class OnePlusGainWithoutBrackets(OnePlusGain):
    """With the brackets of 1 + gain left out, the gain is added."""

    def forward(self, x):
        return self.normalise(x) * 1 + self.weight
