"""Faults in dropout: when it runs, where it falls and how it rescales."""

import torch
import torch.nn.functional as F
from torch import nn

from catalogue.base import Attention, Layer, Positions
from catalogue.entry import fault


@fault("call.eval-is-deterministic")
class DropoutOnInEval(Attention):
    """`F.dropout` is called without `training=`, which defaults to True."""

    def drop(self, weights):
        return F.dropout(weights, self.dropout_prob)


@fault("call.eval-is-deterministic")
class DropoutBuiltInForward(Layer):
    """An `nn.Dropout` is built on every call, so `eval()` never reaches it."""

    def activate(self, x):
        return nn.Dropout(self.dropout.p)(self.activation(x))


@fault("dropout.returns-with-training")
class DropoutLeftOffAfterEval(Attention):
    """A call in eval mode sets the rate to zero for good."""

    def drop(self, weights):
        if not self.training:
            self.dropout_prob = 0.0
        return super().drop(weights)


@fault("dropout.falls-on-the-attention-weights", "contract")
class DropoutRateIgnored(Attention):
    """The rate is 0.1, whatever the constructor was given."""

    def drop(self, weights):
        return F.dropout(weights, 0.1, self.training)


@fault("dropout.falls-on-the-attention-weights")
class DropoutNotRescaled(Attention):
    """The surviving weights are not scaled up, so their mean in training is too small."""

    def drop(self, weights):
        return weights * (torch.rand_like(weights) >= self.dropout_prob) if self.training else weights


@fault("torch.same-dropout-statistics")
class DropoutRescaledByTheRate(Attention):
    """The surviving weights are divided by p, not by 1 - p."""

    def drop(self, weights):
        if not (self.training and self.dropout_prob):
            return weights
        return weights * (torch.rand_like(weights) >= self.dropout_prob) / self.dropout_prob


@fault("dropout.falls-on-the-attention-weights")
class DropoutBeforeSoftmax(Attention):
    """Dropout falls on the scores, where a zero is a score like any other."""

    def score(self, q, k):
        return super().drop(super().score(q, k))

    def drop(self, weights):
        return weights


@fault("dropout.falls-on-the-attention-weights", "contract")
class DropoutOnTheHeads(Attention):
    """Dropout falls on each head's output, not on its weights."""

    def drop(self, weights):
        return weights

    def gather(self, weights, v):
        return super().drop(weights @ v)


@fault("dropout.sites-in-a-layer", "contract")
class HiddenDropoutMissing(Layer):
    """No dropout follows the activation."""

    def feed_forward(self, x):
        return self.narrow(self.activate(self.widen(x)))


@fault("torch.same-dropout-statistics", "contract")
class SublayerDropoutTwice(Layer):
    """Each sublayer's output is dropped twice."""

    def residual(self, x, sublayer, dropout, norm):
        return norm(x + dropout(dropout(sublayer(x))))


@fault("dropout.sites-in-a-layer", "contract")
class DropoutOnTheResidualSum(Layer):
    """Dropout falls on the sum, and so on the residual too."""

    def residual(self, x, sublayer, dropout, norm):
        return norm(dropout(x + sublayer(x)))


@fault("dropout.follows-the-positional-sum", "contract")
class DropoutBeforePositions(Positions):
    """Dropout falls on the words alone, before the table is added."""

    def encode(self, x):
        return self.add(self.dropout(x), self.rows(x))
