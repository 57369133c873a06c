"""Faults in norms and feed-forward networks."""

import torch.nn.functional as F

from catalogue.base import Layer, Norm
from catalogue.entry import fault


@fault("layer.formula")
class NormSampleVariance(Norm):
    """The variance is divided by n - 1."""

    def variance(self, x):
        return x.var(self.axis, keepdim=True)


@fault("norm.eps-is-inside-the-root")
class NormEpsOutsideTheRoot(Norm):
    """eps is added to the standard deviation, not to the variance."""

    def spread(self, variance):
        return variance.sqrt() + self.eps


@fault("norm.eps-is-inside-the-root", "contract")
class NormOtherEps(Norm):
    """eps is 1e-6, not 1e-5."""

    def setup(self):
        self.eps = 1e-6


@fault("norm.eps-is-inside-the-root")
class NormWithoutEps(Norm):
    """Nothing is added to the variance, so a constant row gives NaN."""

    def spread(self, variance):
        return variance.sqrt()


@fault("layer.residual-carries-the-input")
class NormWithoutRoot(Norm):
    """The input is divided by its variance."""

    def spread(self, variance):
        return variance + self.eps


@fault("layer.residual-carries-the-input")
class NormMeanNotSubtracted(Norm):
    """The input is divided by its standard deviation but never centred."""

    def centre(self, x):
        return x


@fault("mask.the-future-is-invisible")
class NormOverPositions(Norm):
    """Mean and variance are taken along the sentence."""

    axis = 0


@fault("call.rows-are-independent")
class NormOverBatch(Norm):
    """Mean and variance are taken across the rows of the batch."""

    axis = 1


@fault("mask.padding-is-invisible")
class NormOverTheWholeSentence(Norm):
    """Mean and variance are taken over all positions and features at once."""

    axis = (0, 2)


@fault("parameters.all-are-trained")
class NormGainUnused(Norm):
    """The norm has a gain and does not apply it."""

    def affine(self, x):
        return x + self.bias


@fault("layer.formula")
class NormBiasBeforeGain(Norm):
    """The bias is added before the gain is applied."""

    def affine(self, x):
        return (x + self.bias) * self.weight


@fault("gradient.is-the-slope-of-the-output")
class NormVarianceDetached(Norm):
    """The variance is treated as a constant in the backward pass."""

    def variance(self, x):
        return super().variance(x.detach())


@fault("layer.formula")
class ActivationMissing(Layer):
    """Nothing stands between the two Linears, so they amount to one."""

    def activate(self, x):
        return x


@fault("torch.same-outputs", "contract")
class ActivationIsGelu(Layer):
    """The activation is GELU, not ReLU."""

    def activate(self, x):
        return F.gelu(x)


@fault("layer.formula")
class ActivationBeforeTheFirstLinear(Layer):
    """The ReLU comes before both Linears."""

    def feed_forward(self, x):
        return self.narrow(self.dropout(self.widen(self.activate(x))))


@fault("layer.formula")
class ActivationAfterTheSecondLinear(Layer):
    """The ReLU comes after both Linears."""

    def feed_forward(self, x):
        return self.activate(self.narrow(self.dropout(self.widen(x))))


@fault("layer.formula")
class ActivationOnBothLinears(Layer):
    """A second ReLU follows the second Linear, so the sublayer can only add."""

    def narrow(self, x):
        return self.activation(self.linear2(x))


@fault("parameters.all-are-trained")
class FeedForwardBiasDropped(Layer):
    """The first Linear has a bias and does not add it."""

    def widen(self, x):
        return F.linear(x, self.linear1.weight)


@fault("call.rows-are-independent")
class FeedForwardRowsMixedUp(Layer):
    """Positions are flattened batch first for the Linears, and read back sequence first."""

    def feed_forward(self, x):
        return super().feed_forward(x.transpose(0, 1).flatten(0, 1)).view(x.shape)
