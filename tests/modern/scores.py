"""Scales, caps, biases and sinks, and their faults."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from .base import HEAD, WIDTH, Attention, distances
from .entry import fault, sound
from .rotary import NoPositions

CAP = 5


@sound(score=lambda s, **_: s * 4 / 12)
class StatedScale(Attention):
    """Scores are divided by the root of a stated constant, inside torch's fused attention."""

    def attend(self, q, k, v, attention_mask):
        seen = self.seen(q.size(2), attention_mask)
        return F.scaled_dot_product_attention(q, *self.share(k, v), seen, scale=144**-0.5)


@sound(score=lambda s, layer, **_: s / (1, 2)[layer])
class ScaleByLayer(Attention):
    """Scores are also divided by the layer's number."""

    def scores(self, q, k):
        return super().scores(q, k) / (self.layer + 1)


@sound(score=lambda s, **_: s * (1 + 0.1 * math.log(40)) ** 2)
class ScaleForYarn(Attention):
    """Queries and keys are each lengthened by YaRN's factor."""

    def scores(self, q, k):
        factor = 1 + 0.1 * math.log(40)
        return super().scores(q * factor, k * factor)


@sound(score=lambda s, i, **_: s * (1 + 0.1 * math.log(2) * (i >= 64).double()))
class ScaleByPosition(Attention):
    """Queries grow with the logarithm of how many original contexts lie before them."""

    def prepare(self):
        self.original_max_position_embeddings = 64

    def scores(self, q, k):
        contexts = torch.arange(q.size(2)) // self.original_max_position_embeddings
        return super().scores(q * (1 + 0.1 * contexts.to(q.dtype).log1p())[:, None], k)


@sound(score=lambda s, **_: CAP * (2 * torch.sigmoid(2 * s / CAP) - 1))
class Capped(Attention):
    """A tanh caps the scores before the mask."""

    def hide(self, scores, seen):
        return super().hide(CAP * torch.tanh(scores / CAP), seen)


@sound(score=lambda s, i, j, h, **_: s - (i - j) / 2 ** (h + 1))
class Alibi(NoPositions):
    """Each head lowers far keys by its own slope."""

    heads = 8

    def slopes(self):
        return 2 ** (-8 * torch.arange(1, self.heads + 1)[:, None, None] / self.heads)

    def bias(self, length):
        return -self.slopes() * distances(length)

    def scores(self, q, k):
        return super().scores(q, k) + self.bias(q.size(2)).to(q.dtype)


@sound()
class AlibiByKey(Alibi):
    """The slope multiplies the key's position alone, which the softmax cannot tell from the distance."""

    def bias(self, length):
        return self.slopes() * torch.arange(length)


def bucket_bias(s, i, j, h, w, **_):
    bucket = sum(i - j >= edge for edge in (1, 2, 3, 4, 7, 11, 19))
    return s + w["buckets.weight"][bucket, h]


@sound(score=bucket_bias)
class BucketBias(NoPositions):
    """As in T5, each head learns a bias for each near distance, and for buckets of far ones."""

    def prepare(self):
        self.buckets = nn.Embedding(8, self.heads)

    def bucket(self, distance):
        far = 4 + (4 * torch.log(distance.clamp(min=4) / 4) / math.log(30 / 4)).long()
        return torch.where(distance < 4, distance.clamp(min=0), far.clamp(max=7))

    def scores(self, q, k):
        return super().scores(q, k) + self.buckets(self.bucket(distances(q.size(2)))).permute(2, 0, 1)


@sound(sink=lambda w, h: w["sinks"][h].exp())
class Sinks(Attention):
    """Each head has a learnt score that takes part in the softmax and has no value."""

    def prepare(self):
        self.sinks = nn.Parameter(torch.zeros(self.heads))

    def with_sink(self, scores):
        return torch.cat([scores, self.sinks[:, None, None].expand(*scores.shape[:-1], 1)], -1).softmax(-1)

    def weigh(self, scores):
        return self.with_sink(scores)[..., :-1]


@sound()
class SinksByLogsumexp(Sinks):
    """The usual weights are scaled down by the share that the sink leaves."""

    def weigh(self, scores):
        return scores.softmax(-1) * torch.sigmoid(scores.logsumexp(-1, keepdim=True) - self.sinks[:, None, None])


@fault()
class ScaleMissing(Attention):
    """Scores are not scaled: a known slip, which a few released models make on purpose."""

    def scores(self, q, k):
        return q @ k.mT


@fault()
class ScaleByModelWidth(Attention):
    """Scores are divided by the root of the model's width."""

    def scores(self, q, k):
        return q @ k.mT / math.sqrt(WIDTH)


@fault()
class ScaleWithoutRoot(Attention):
    """Scores are divided by the head's width, with no root."""

    def scores(self, q, k):
        return q @ k.mT / HEAD


@fault("emmtrix/emx-onnx-cgen/pull/731")
class CapAfterMask(Capped):
    """The cap comes after the mask, and lifts hidden keys back to a finite score."""

    def hide(self, scores, seen):
        return CAP * torch.tanh(scores.masked_fill(~seen, -torch.inf) / CAP)


@fault("meta-pytorch/attention-gym/pull/86")
class AlibiFavoursFarKeys(Alibi):
    """The slope has the wrong sign."""

    def bias(self, length):
        return self.slopes() * distances(length)


@fault()
class AlibiByQuery(AlibiByKey):
    """The slope multiplies the query's position, which the softmax cancels."""

    def bias(self, length):
        return self.slopes() * torch.arange(length)[:, None]


@fault(length=300)
class AlibiInBfloat16(AlibiByKey):
    """The bias is rounded to bfloat16, so late keys that are neighbours get the same."""

    def bias(self, length):
        return super().bias(length).bfloat16()


@fault()
class BucketsOfTheFuture(BucketBias):
    """The distance has the wrong sign, so every key that is seen falls into the first bucket."""

    def bucket(self, distance):
        return super().bucket(-distance)


@fault()
class SinkAddedToScores(Sinks):
    """The sink is added to every score, where the softmax cancels it."""

    def weigh(self, scores):
        return (scores + self.sinks[:, None, None]).softmax(-1)


@fault()
class SinkRenormalisedAway(Sinks):
    """The weights are renormalised after the sink has taken its share."""

    def weigh(self, scores):
        return F.normalize(super().weigh(scores), p=1, dim=-1)


@fault()
class SinkCutFromWrongEnd(Sinks):
    """The first key's weight is dropped in place of the sink's, so each value gets its neighbour's."""

    def weigh(self, scores):
        return self.with_sink(scores)[..., 1:]
