"""Faults in how masks are read, placed, applied and passed on."""

import torch
import torch.nn.functional as F

from catalogue.base import Attention, DecoderLayer, Layer, Stack
from catalogue.entry import SHAPE, fault
from transformer_spec.core.case import Sizes, additive, future


@fault("mask.padding-is-invisible", "contract")
class MaskInverted(Attention):
    """True means attend."""

    def additive(self, mask, like):
        return super().additive(mask if mask.is_floating_point() else ~mask, like)


@fault("mask.blocked-pairs-are-invisible")
class MaskFillThrownAway(Attention):
    """The result of `masked_fill` is not assigned."""

    def hide(self, scores, mask):
        scores.masked_fill(mask.isneginf(), -torch.inf)
        return scores


@fault("mask.float-equals-bool", "contract")
class MaskAddedAsZeroOne(Attention):
    """A boolean mask is added to the scores as 0 and 1."""

    def additive(self, mask, like):
        return mask.to(like)


@fault("mask.worked-example-padding")
class MaskTinyFill(Attention):
    """Blocked scores are set to -1e-9, a slip for -1e9."""

    def hide(self, scores, mask):
        return (scores + mask).masked_fill(mask.isneginf(), -1e-9)


@fault("mask.padding-equals-absence")
class MaskMultiplied(Attention):
    """Blocked scores are multiplied by zero, which leaves them a weight."""

    def hide(self, scores, mask):
        return scores * ~mask.isneginf()


@fault("mask.holds-against-any-score", "contract")
class MaskSmallFill(Attention):
    """-1e4 is added to blocked scores, which large scores overcome."""

    def hide(self, scores, mask):
        return scores + mask.clamp(min=-1e4)


@fault("mask.works-in-half-precision", "contract")
class MaskFillOverflowsHalf(Attention):
    """Blocked scores are set to -1e9, which float16 cannot hold."""

    def hide(self, scores, mask):
        return (scores + mask).masked_fill(mask.isneginf(), -1e9)


@fault("mask.an-empty-row-stays-finite", "contract")
class EmptyRowIsNan(Attention):
    """A query with no key gives NaN, which reaches every gradient (E10)."""

    def normalise(self, scores):
        return scores.softmax(self.axis)


@fault("mask.an-empty-row-attends-to-nothing", "contract")
class EmptyRowAttendsToPadding(Attention):
    """Blocked scores are set to the type's minimum, so a query with no key averages the blocked ones."""

    def hide(self, scores, mask):
        return (scores + mask).clamp(min=torch.finfo(scores.dtype).min)


@fault("mask.worked-example-triangle")
class MaskAfterSoftmax(Attention):
    """Blocked weights are zeroed after the softmax, so the rest no longer sum to 1."""

    def weigh(self, scores, mask):
        return self.normalise(scores).masked_fill(mask.isneginf(), 0)


@fault("mask.floats-are-added", "contract")
class FloatMaskScaled(Attention):
    """A float mask is added before the scale, not after it."""

    def weigh(self, scores, mask):
        return super().weigh(scores, mask * self.scale())


@fault("torch.same-under-every-mask", "contract")
class FloatMaskReadAsBool(Attention):
    """Any entry of a float mask but 0 blocks its key."""

    def additive(self, mask, like):
        return super().additive(mask != 0, like)


@fault("mask.float-equals-bool", "contract")
class FloatPaddingRefused(Attention):
    """A float padding mask raises, though the tutorial promises one (E3)."""

    def mask(self, padding, pairs, total):
        total = super().mask(None, pairs, total)
        return total if padding is None else total.masked_fill(self.place_padding(padding), -torch.inf)


@fault("mask.both-masks-hide-their-union")
class SecondMaskReplacesFirst(Attention):
    """With both masks given, the padding mask is lost."""

    def mask(self, padding, pairs, total):
        return super().mask(padding if pairs is None else None, pairs, total)


@fault("mask.padding-is-invisible")
class PaddingTiledOverHeads(Attention):
    """The padding mask is tiled over batch x heads with `repeat`, not `repeat_interleave`."""

    def place_padding(self, padding):
        return padding.repeat(self.num_heads, 1).view(len(padding), self.num_heads, 1, -1)


@fault("mask.padding-is-invisible", sizes=Sizes(batch=SHAPE.heads))
class PaddingOnTheHeadAxis(Attention):
    """The padding mask is one axis short, so its rows land on the heads."""

    def place_padding(self, padding):
        return padding[:, None, :]


@fault("mask.padding-is-invisible", kind="encoder_layer")
class PaddingOnTheQueryAxis(Attention):
    """The padding mask blocks queries instead of keys."""

    def place_padding(self, padding):
        return padding[:, None, :, None]


@fault("mask.padding-equals-absence")
class PaddingOfTheFirstRowForAll(Attention):
    """Every row of the batch gets the first row's padding mask."""

    def place_padding(self, padding):
        return super().place_padding(padding[:1])


@fault("mask.the-future-is-invisible", kind="encoder_layer")
class PairMaskTransposed(Attention):
    """The query-by-key mask is transposed, so a causal mask hides the past."""

    def place_pairs(self, pairs):
        return pairs.mT


@fault("mask.the-future-is-invisible")
class CausalMaskShowsTheNextWord(Layer):
    """The mask is applied one key late, so a causal mask shows each word the next one."""

    def attend(self, x, padding, pairs, **cache):
        return super().attend(x, padding, None if pairs is None else F.pad(pairs, (1, -1)), **cache)


@fault("layer.formula")
class CausalMaskHidesTheWordItself(DecoderLayer):
    """The layer builds its own causal mask, and includes the diagonal."""

    def attend(self, x, padding, pairs, **cache):
        return super().attend(x, padding, union(pairs, future(len(x), len(x), 0)), **cache)


@fault("layer.formula")
class CausalMaskOneLate(DecoderLayer):
    """The layer builds its own causal mask, and starts it one diagonal too high."""

    def attend(self, x, padding, pairs, **cache):
        return super().attend(x, padding, union(pairs, future(len(x), len(x), 2)), **cache)


@fault("mask.the-future-is-invisible")
class CausalMaskNotPassed(Layer):
    """The layer does not hand its query-by-key mask to the self-attention."""

    def attend(self, x, padding, pairs, **cache):
        return super().attend(x, padding, None, **cache)


@fault("mask.padding-is-invisible")
class PaddingNotPassed(Layer):
    """The layer does not hand its padding mask to the self-attention."""

    def attend(self, x, padding, pairs, **cache):
        return super().attend(x, None, pairs, **cache)


@fault("mask.padding-is-invisible")
class SourcePaddingNotPassed(DecoderLayer):
    """The layer does not hand the source's padding mask to the cross-attention."""

    def consult(self, x, memory, padding, pairs, **cache):
        return super().consult(x, memory, None, pairs, **cache)


@fault("torch.same-under-every-mask")
class MemoryMaskNotPassed(DecoderLayer):
    """The layer does not hand `memory_mask` to the cross-attention."""

    def consult(self, x, memory, padding, pairs, **cache):
        return super().consult(x, memory, padding, None, **cache)


@fault("decoder.reads-all-of-its-memory")
class CausalCrossAttention(DecoderLayer):
    """A causal mask also falls on the cross-attention."""

    def consult(self, x, memory, padding, pairs, **cache):
        return super().consult(x, memory, padding, union(pairs, future(len(x), len(memory))), **cache)


@fault("layer.order-is-invisible-without-positions", "contract")
class AlwaysCausal(Layer):
    """Self-attention is causal even when no mask is given."""

    def attend(self, x, padding, pairs, **cache):
        return super().attend(x, padding, union(pairs, future(len(x), len(x))), **cache)


@fault("mask.padding-is-invisible")
class MasksReachTheFirstLayerOnly(Stack):
    """Only the first layer of a stack gets the masks."""

    def bind(self, *arguments, **cache):
        memory = [tensor for tensor in arguments if tensor is not None and tensor.dim() == 3]
        return super().bind(*arguments, **cache)[:1] + super().bind(*memory, **cache)[1:]


def union(given, own):
    if given is None:
        return own
    return given + additive(own, given.dtype) if given.is_floating_point() else given | own
