"""Faults in the arithmetic of attention: projections, heads, scale, softmax and output."""

import torch
import torch.nn.functional as F
from torch import nn

from catalogue.base import Attention
from catalogue.entry import fault
from transformer_spec.spec.subjects import own_slots


@fault("attention.scale")
class ScaleByModelWidth(Attention):
    """Scores are divided by the root of the model width, not of the head width."""

    def scale(self):
        return self.word_emb_dim**-0.5


@fault("golden.same-logits-and-maps")
class ScaleByHeadCount(Attention):
    """Scores are divided by the root of the number of heads."""

    def scale(self):
        return self.num_heads**-0.5


@fault("attention.scale")
class ScaleWithoutRoot(Attention):
    """Scores are divided by the head width itself, as when both queries and scores are scaled."""

    def scale(self):
        return 1 / self.head_dim


@fault("attention.scale")
class ScaleMultiplied(Attention):
    """Scores are multiplied by the root of the head width."""

    def scale(self):
        return self.head_dim**0.5


@fault("torch.same-outputs")
class ScaleMissing(Attention):
    """Scores are not scaled, as in the tutorial's figures (E14)."""

    def scale(self):
        return 1


@fault("attention.weights-sum-to-one")
class ScaleAfterSoftmax(Attention):
    """The scale is applied to the weights instead of the scores."""

    def weigh(self, scores, mask):
        return super().weigh(scores / self.scale(), mask) * self.scale()


@fault("attention.heads-are-contiguous-slices")
class SplitByBareReshape(Attention):
    """Heads are split by a reshape with no transpose, which mixes positions with features."""

    def split(self, x):
        return x.transpose(0, 1).reshape(x.size(1), self.num_heads, len(x), -1)


@fault("attention.queries-are-answered-alone")
class MergeByBareReshape(Attention):
    """Heads are merged by a reshape with no transpose."""

    def merge(self, heads):
        return heads.reshape(len(heads), heads.size(2), -1).transpose(0, 1)


@fault("call.rows-are-independent")
class HeadMajorReadAsBatchMajor(Attention):
    """Heads are stacked head by head on the batch axis, and read back row by row."""

    def merge(self, heads):
        return super().merge(heads.transpose(0, 1).reshape(heads.shape))


@fault("attention.heads-are-contiguous-slices", "contract")
class MergeInterleaved(Attention):
    """Heads are cut as slices, but their features are interleaved on the way back."""

    def merge(self, heads):
        return heads.permute(2, 0, 3, 1).flatten(2)


@fault("attention.formula")
class HeadsNeverSplit(Attention):
    """The scores of all heads are summed, so one head as wide as the model is scaled as a narrow one."""

    def score(self, q, k):
        return super().score(q, k).sum(1, keepdim=True)


@fault("names.attention-has-four-projections")
class OneProjectionForAllHeads(Attention):
    """The input is cut into heads first, and one head-sized Linear serves them all."""

    def setup(self):
        self.q_in_proj, self.k_in_proj, self.v_in_proj = (nn.Linear(self.head_dim, self.head_dim) for _ in "qkv")

    def project(self, *inputs):
        return [x.flatten(2) for x in super().project(*(x.unflatten(-1, (self.num_heads, -1)) for x in inputs))]


@fault("shape.output-is-shaped-like-the-query")
class KeysReshapedWithQueryLength(Attention):
    """Keys and values are reshaped with the query's length, which works in self-attention only."""

    def split_all(self, q, k, v):
        return super().split_all(q, k.reshape(q.shape), v.reshape(q.shape))


@fault("shape.output-is-shaped-like-the-query", "contract")
class OutputLeftBatchFirst(Attention):
    """The input is sequence first, but the output is batch first."""

    def join(self, x):
        return super().join(x).transpose(0, 1)


@fault("torch.same-outputs-from-its-weights", "contract")
class WeightUsedTransposed(Attention):
    """The output projection computes x W, not x W^T."""

    def join(self, x):
        return x @ self.out_proj.weight + self.out_proj.bias


@fault("attention.formula", "contract")
class KeyAndValueInputsSwapped(Attention):
    """The second argument is taken for the values and the third for the keys."""

    def project(self, query, key, value):
        return super().project(query, value, key)


@fault("attention.formula")
class ValuesFromTheKeyInput(Attention):
    """The value projection reads the key input, so the value input is never used."""

    def project(self, query, key, value):
        return super().project(query, key, key)


@fault("parameters.all-are-trained")
class QueryProjectionUsedForKeys(Attention):
    """The keys go through the query's Linear, and their own is never called."""

    def project(self, query, key, value):
        return self.q_in_proj(query), self.q_in_proj(key), self.v_in_proj(value)


@fault("parameters.all-are-trained")
class ValuesNeverProjected(Attention):
    """The weights average the raw values."""

    def project(self, query, key, value):
        return self.q_in_proj(query), self.k_in_proj(key), value


@fault("attention.self-attention-is-no-special-case")
class SelfAttentionShortcutMisordered(Attention):
    """The shortcut for one shared input unpacks K and V in the wrong order."""

    def project(self, query, key, value):
        q, k, v = super().project(query, key, value)
        return (q, v, k) if query is key is value else (q, k, v)


@fault("layer.formula", kind="encoder_layer")
class WeightsTransposed(Attention):
    """The values are weighed by the transposed weights, which has a shape in self-attention only."""

    def gather(self, weights, v):
        return weights.mT @ v


@fault("attention.weights-sum-to-one")
class SoftmaxOverQueries(Attention):
    """The softmax runs over the queries."""

    axis = -2


@fault("attention.heads-are-contiguous-slices")
class SoftmaxOverHeads(Attention):
    """The softmax runs over the heads."""

    axis = 1


@fault("call.rows-are-independent")
class SoftmaxOverBatch(Attention):
    """The softmax runs over the rows of the batch."""

    axis = 0


@fault("attention.weights-sum-to-one")
class SoftmaxMissing(Attention):
    """The scores themselves weigh the values, as in the tutorial's fourth step (E16)."""

    def normalise(self, scores):
        return scores.masked_fill(scores.isneginf(), 0)


@fault("torch.same-attention-weights")
class SoftmaxTwice(Attention):
    """The softmax is taken of weights that already sum to 1."""

    def normalise(self, scores):
        return super().normalise(super().normalise(scores).masked_fill(scores.isneginf(), -torch.inf))


@fault("mask.holds-against-any-score")
class SoftmaxOverflows(Attention):
    """The softmax is exp(x) / sum(exp(x)) with no maximum taken out, so large scores give NaN."""

    def normalise(self, scores):
        return scores.exp() / scores.exp().sum(self.axis, keepdim=True).clamp(min=torch.finfo(scores.dtype).tiny)


@fault("attention.keys-are-a-set")
class ValuesSplitByBareReshape(Attention):
    """Queries and keys are split rightly, but the values by a reshape with no transpose."""

    def split_all(self, q, k, v):
        return self.split(q), self.split(k), v.transpose(0, 1).reshape(self.split(v).shape)


@fault("attention.weights-on-request", "contract")
class WeightsReportedAsHeadMean(Attention):
    """The weights that are returned are averaged over the heads."""

    def report(self, weights):
        return weights.mean(1)


@fault("parameters.all-are-trained")
class OutputProjectionSkipped(Attention):
    """The merged heads are returned without their Linear."""

    def join(self, x):
        return x


@fault("attention.formula")
class OutputProjectedTwice(Attention):
    """The merged heads go through their Linear twice."""

    def join(self, x):
        return self.out_proj(self.out_proj(x))


@fault("torch.same-self-attention")
class OutputBiasDropped(Attention):
    """The output projection has a bias and does not add it."""

    def join(self, x):
        return F.linear(x, self.out_proj.weight)


def without_output(attention):
    return {role: slot for x in "qkv" for role, slot in own_slots(getattr(attention, f"{x}_in_proj"), x).items()}


@fault("call.eval-is-deterministic", roles=without_output)
class LinearBuiltInForward(Attention):
    """The output projection is built anew on every call."""

    def setup(self):
        del self.out_proj

    def join(self, x):
        return nn.Linear(self.word_emb_dim, self.word_emb_dim).to(x)(x)


@fault("torch.same-gradients")
class WeightsDetached(Attention):
    """The attention weights are detached, so queries and keys never learn."""

    def gather(self, weights, v):
        return weights.detach() @ v


@fault("gradient.is-the-slope-of-the-output")
class KeyInputDetached(Attention):
    """No gradient flows back through the keys."""

    def project(self, query, key, value):
        return super().project(query, key.detach(), value)


@fault("call.inputs-are-left-alone")
class QueryScaledInPlace(Attention):
    """After projecting it, the module scales the caller's query in place."""

    def project(self, query, key, value):
        projected = super().project(query.clone(), key.clone(), value.clone())
        query.detach().mul_(self.scale())
        return projected


@fault("call.rows-are-independent")
class StateKeptBetweenCalls(Attention):
    """The first keys and values of each shape are kept on the module, and later calls attend to them."""

    def remember(self, k, v, cache):
        kept = vars(self).setdefault("kept", {})
        if (k.shape, k.dtype) in kept:
            return kept[k.shape, k.dtype]
        kept[k.shape, k.dtype] = k.detach(), v.detach()
        return k, v


@fault("torch.same-in-lower-precision", "contract")
class SoftmaxInBfloat16(Attention):
    """A float32 softmax is computed in bfloat16, to save memory."""

    def normalise(self, scores):
        return super().normalise(scores.bfloat16() if scores.dtype == torch.float32 else scores).to(scores)
