"""Where the norms and the residuals stand, the two ends of the model, and their faults."""

import math

import torch
import torch.nn.functional as F

from .base import EPS, WIDTH, Layer, Model
from .entry import fault, sound
from .reference import rms


@sound(step=lambda x, f, n: n(x + f(x)))
class PostNorm(Layer):
    """Each sum is normalised."""

    def add(self, x, sublayer, norm):
        return norm(sublayer(x) + x)


@sound(step=lambda x, f, n: x + n(f(x)))
class NormOnOutput(Layer):
    """Each sublayer's output is normalised, and its input is not."""

    def add(self, x, sublayer, norm):
        return norm(sublayer(x)) + x


@sound(output=lambda x, a, f, n1, n2, n3, n4: (y := x + n2(a(n1(x)))) + n4(f(n3(y))))
class Sandwich(Layer):
    """Each sublayer has a norm before it and another after it."""

    norms = 4

    def forward(self, x, attention_mask=None):
        x = x + self.norm2(self.attention(self.norm1(x), attention_mask))
        return x + self.norm4(self.feed_forward(self.norm3(x)))


@sound(output=lambda x, a, f, n1, n2: x + a(n1(x)) + f(n2(x)))
class Parallel(Layer):
    """Both sublayers read the layer's input, each through its own norm."""

    def forward(self, x, attention_mask=None):
        return self.feed_forward(self.norm2(x)) + self.attention(self.norm1(x), attention_mask) + x


@sound(output=lambda x, a, f, n: x + a(n(x)) + f(n(x)))
class ParallelWithOneNorm(Layer):
    """Both sublayers read the same normalised input."""

    norms = 1

    def forward(self, x, attention_mask=None):
        normed = self.norm1(x)
        return x + (self.attention(normed, attention_mask) + self.feed_forward(normed))


@sound(step=lambda x, f, n: x + 0.22 * f(n(x)))
class SublayerMultiplier(Layer):
    """Each sublayer's output is multiplied by a constant."""

    def add(self, x, sublayer, norm):
        return torch.add(x, sublayer(norm(x)), alpha=0.22)


@sound(step=lambda x, f, n: n(1.41 * x + f(x)))
class ResidualMultiplier(PostNorm):
    """The residual is multiplied by a constant before the sum is normalised."""

    def add(self, x, sublayer, norm):
        return norm(x * 1.41 + sublayer(x))


@sound(words=lambda x: x * 48**0.5)
class WordsTimesRoot(Model):
    """Word vectors are multiplied by the root of the width."""

    def embed(self, ids):
        return self.embedding(ids) * math.sqrt(WIDTH)


@sound(words=lambda x: 12 * x)
class WordsTimesConstant(Model):
    """Word vectors are multiplied by a stated constant."""

    def embed(self, ids):
        return self.embedding(ids) * 12.0


@sound(words=rms)
class WordsNormalised(Model):
    """Word vectors are normalised, with no gain."""

    def embed(self, ids):
        return F.rms_norm(self.embedding(ids), (WIDTH,), eps=EPS)


@sound(head="embedding.weight")
class HeadTied(Model):
    """The embedding's matrix is also the head."""

    def __init__(self):
        super().__init__()
        del self.head

    def logits(self, x):
        return self.norm(x) @ self.embedding.weight.T


@sound(logits=lambda z: 0.125 * z)
class LogitsScaled(Model):
    """The logits are divided by a constant."""

    def logits(self, x):
        return super().logits(x) / 8


@sound(logits=lambda z: 30 * torch.sigmoid(z / 7.5) - 15)
class LogitsCapped(Model):
    """A tanh caps the logits."""

    def logits(self, x):
        return 15 * torch.tanh(super().logits(x) / 15)


@fault()
class ResidualDoubled(Layer):
    """The residual is added twice."""

    def add(self, x, sublayer, norm):
        return x + super().add(x, sublayer, norm)


@fault()
class ResidualMissing(Layer):
    """The feed-forward's output replaces the sum."""

    def forward(self, x, attention_mask=None):
        return self.feed_forward(self.norm2(x + self.attention(self.norm1(x), attention_mask)))


@fault()
class ResidualStale(Layer):
    """The feed-forward is added to the layer's input, so the attention's output leaves the sum."""

    def forward(self, x, attention_mask=None):
        return x + self.feed_forward(self.norm2(x + self.attention(self.norm1(x), attention_mask)))


@fault()
class SandwichNormReused(Sandwich):
    """The attention's second norm also serves the feed-forward, whose own first norm is never used."""

    def forward(self, x, attention_mask=None):
        x = x + self.norm2(self.attention(self.norm1(x), attention_mask))
        return x + self.norm4(self.feed_forward(self.norm2(x)))


@fault()
class ParallelResidualInEachBranch(Parallel):
    """Each parallel branch brings its own residual, so the input is added twice."""

    def forward(self, x, attention_mask=None):
        return (x + self.attention(self.norm1(x), attention_mask)) + (x + self.feed_forward(self.norm2(x)))


@fault()
class WordsTimesWidth(WordsTimesRoot):
    """Word vectors are multiplied by the width, with no root."""

    def embed(self, ids):
        return self.embedding(ids) * WIDTH


@fault()
class LastNormSkipped(Model):
    """The head reads the last sum, and the last norm is never used."""

    def logits(self, x):
        return self.head(x)
