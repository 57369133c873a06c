"""Faults in how sublayers make a layer, and layers a stack."""

from functools import partial

from torch import nn

from catalogue.base import DecoderLayer, Layer, Stack
from catalogue.entry import fault
from transformer_spec.core.case import Sizes


@fault("golden.stored-weights-translate")
class ResidualsMissing(Layer):
    """No sublayer has a residual connection, as in the tutorial's figures (E15)."""

    def residual(self, x, sublayer, dropout, norm):
        return norm(dropout(sublayer(x)))


@fault("layer.residual-carries-the-input")
class FeedForwardResidualMissing(Layer):
    """The feed-forward network has no residual connection."""

    def chain(self, x, blocks):
        sublayer, dropout, norm = blocks[-1]
        return norm(dropout(sublayer(super().chain(x, blocks[:-1]))))


@fault("layer.formula")
class ResidualFromTheNormalisedInput(Layer):
    """The norm comes first, and its output is also what the residual carries."""

    def residual(self, x, sublayer, dropout, norm):
        x = norm(x)
        return x + dropout(sublayer(x))


@fault("layer.residual-carries-the-input")
class ResidualFromTheLayerInput(Layer):
    """Every residual carries the layer's input, not the previous block's output."""

    def chain(self, x, blocks):
        first = x
        for sublayer, dropout, norm in blocks:
            x = norm(first + dropout(sublayer(x)))
        return x


@fault("layer.formula")
class ResidualAddedTwice(Layer):
    """The sublayer adds its input, and the layer adds it again."""

    def residual(self, x, sublayer, dropout, norm):
        return norm(x + x + dropout(sublayer(x)))


@fault("layer.residual-carries-the-input", "contract")
class NormOnTheBranchOnly(Layer):
    """A bracket is misplaced: the norm falls on the sublayer's output, before the residual is added."""

    def residual(self, x, sublayer, dropout, norm):
        return x + norm(dropout(sublayer(x)))


@fault("call.inputs-are-left-alone")
class ResidualAddedInPlace(Layer):
    """`x += ...` writes into the caller's tensor."""

    def residual(self, x, sublayer, dropout, norm):
        x += dropout(sublayer(x))
        return norm(x)


@fault("gradient.is-the-slope-of-the-output")
class ResidualDetached(Layer):
    """No gradient flows along the residual connections."""

    def residual(self, x, sublayer, dropout, norm):
        return norm(x.detach() + dropout(sublayer(x)))


@fault("torch.same-outputs", "contract")
class NormFirst(Layer):
    """The layer is pre-norm."""

    def residual(self, x, sublayer, dropout, norm):
        return x + dropout(sublayer(norm(x)))


@fault("parameters.all-are-trained")
class NormsSkipped(Layer):
    """The layer builds its norms and never calls them."""

    def residual(self, x, sublayer, dropout, norm):
        return x + dropout(sublayer(x))


@fault("layer.formula")
class NormBeforeAndAfter(Layer):
    """Each norm runs twice: on the sublayer's input and on the sum."""

    def residual(self, x, sublayer, dropout, norm):
        return norm(x + dropout(sublayer(norm(x))))


@fault("parameters.each-has-one-role")
class OneNormBuiltForTwo(Layer):
    """One norm is built, and serves two sublayers."""

    def setup(self):
        self.norm2 = self.norm1


@fault("parameters.all-are-trained")
class FirstNormCalledTwice(Layer):
    """The last block calls the first norm, and its own is never used."""

    def chain(self, x, blocks):
        return super().chain(x, [*blocks[:-1], (*blocks[-1][:2], self.norm1)])


@fault("torch.same-outputs-from-its-weights", "contract")
class NormsSwapped(Layer):
    """`norm1` and `norm2` have changed places."""

    def chain(self, x, blocks):
        return super().chain(x, [(*blocks[0][:2], self.norm2), (*blocks[1][:2], self.norm1), *blocks[2:]])


@fault("layer.formula")
class FeedForwardFirst(Layer):
    """The feed-forward block runs before the attention."""

    def chain(self, x, blocks):
        return super().chain(x, [blocks[-1], *blocks[:-1]])


@fault("parameters.all-are-trained")
class FeedForwardSkipped(Layer):
    """The layer returns before its feed-forward block."""

    def chain(self, x, blocks):
        return super().chain(x, blocks[:-1])


@fault("layer.formula")
class FeedForwardReadsTheLayerInput(Layer):
    """The feed-forward network reads the layer's input, not the attention's result."""

    def chain(self, x, blocks):
        sublayer, dropout, norm = blocks[-1]
        return super().chain(x, [*blocks[:-1], (lambda _: sublayer(x), dropout, norm)])


@fault("layer.formula")
class AttentionBlockTwice(Layer):
    """The self-attention block runs twice."""

    def chain(self, x, blocks):
        return super().chain(x, [blocks[0], *blocks])


@fault("layer.formula")
class CrossQueryTakenTooEarly(DecoderLayer):
    """The cross-attention's query is the layer's input, not the self-attention's result."""

    def chain(self, x, blocks):
        own, (consult, dropout, norm), last = blocks
        return super().chain(x, [own, (lambda _: consult(x), dropout, norm), last])


@fault("layer.formula", sizes=Sizes(length=5, memory_length=5))
class CrossQueryFromTheEncoder(DecoderLayer):
    """The cross-attention takes query and key from the memory, and values from a target of equal length."""

    def consult(self, x, memory, padding, pairs, **cache):
        return self.multihead_attn(memory, memory, x, padding, pairs, **cache)


@fault("decoder.reads-all-of-its-memory")
class MemoryNeverRead(DecoderLayer):
    """The second attention is another self-attention."""

    def consult(self, x, memory, padding, pairs, **cache):
        return self.multihead_attn(x, x, x, **cache)


@fault("layer.formula")
class CrossAttentionFirst(DecoderLayer):
    """The cross-attention block runs before the self-attention."""

    def chain(self, x, blocks):
        return super().chain(x, [blocks[1], blocks[0], blocks[2]])


@fault("parameters.each-has-one-role")
class OneAttentionForSelfAndCross(DecoderLayer):
    """One attention module serves as self-attention and as cross-attention."""

    def setup(self):
        self.multihead_attn = self.self_attn


@fault("torch.same-gradients")
class MemoryDetached(DecoderLayer):
    """No gradient flows back to the encoder."""

    def consult(self, x, memory, *masks, **more):
        return super().consult(x, memory.detach(), *masks, **more)


@fault("parameters.all-are-trained")
class EveryLayerReadsTheEmbedding(Stack):
    """Each layer gets the stack's input, so only the last one counts."""

    def chain(self, x, layers):
        for layer in layers:
            output = layer(x)
        return output


@fault("parameters.all-are-trained")
class LastLayerSkipped(Stack):
    """The loop stops one layer short."""

    def chain(self, x, layers):
        return super().chain(x, layers[:-1])


@fault("torch.same-at-base-size", "contract")
class LayersReversed(Stack):
    """The layers run from last to first."""

    def chain(self, x, layers):
        return super().chain(x, layers[::-1])


@fault("parameters.all-are-trained")
class FinalNormSkipped(Stack):
    """The stack has a final norm and never calls it (E15)."""

    def finish(self, x):
        return x


@fault("layer.residual-carries-the-input")
class FinalNormAfterEveryLayer(Stack):
    """The final norm is indented into the loop."""

    def chain(self, x, layers):
        return super().chain(x, [partial(self.then_norm, layer) for layer in layers[:-1]] + layers[-1:])

    def then_norm(self, layer, x):
        return self.finish(layer(x))


@fault("parameters.all-are-registered")
class LayersInAPlainList(Stack):
    """The layers are kept in a Python list, where no optimiser finds them."""

    def setup(self):
        layers = list(self.layers)
        del self.layers
        self.layers = layers


@fault("torch.same-after-training")
class OneLayerSharedByAll(Stack):
    """The stack holds one layer several times."""

    def setup(self):
        self.layers = nn.ModuleList([self.layers[0]] * self.num_layers)


@fault("parameters.each-has-one-role")
class OneFeedForwardSharedByAll(Stack):
    """All layers were handed the same feed-forward network."""

    def setup(self):
        for layer in self.layers:
            layer.linear1, layer.linear2 = self.layers[0].linear1, self.layers[0].linear2
