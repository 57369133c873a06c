"""Where torch.nn departs from itself on the CPU, and so why the oracle is pinned to one path.

They take `impl` as every clause does, but none of its code runs. A failure means that torch changed.
"""

from contextlib import contextmanager

import pytest
import torch
from torch import nn

from transformer_spec.core.case import additive, future
from transformer_spec.core.clause import clause
from transformer_spec.core.compare import EXACT, difference
from transformer_spec.core.oracle import reference_path
from transformer_spec.core.weights import randomise

WIDTH, HEADS, LENGTH = 8, 2, 32  # enough keys to fill a vector register, where one of the quirks lives
LAYER = {"dim_feedforward": 12, "dropout": 0.0, "batch_first": True}
X = torch.randn(2, LENGTH, WIDTH, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
CAUSAL = future(LENGTH, LENGTH)
RIGHT_PADDING = torch.arange(LENGTH) >= torch.tensor([[LENGTH], [20]])

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def ready(module):
    """Two modules of one shape get the same weights. A bias that chanced to be positive would be drawn as a gain."""
    for name, parameter in module.named_parameters():
        if name.endswith("bias"):
            parameter.data.zero_()
    randomise(module.double().parameters(), seed=0)
    return module.eval()


def attention():
    return ready(nn.MultiheadAttention(WIDTH, HEADS, batch_first=True))


def encoder(**options):
    return ready(nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, HEADS, **LAYER, **options), 2))


def fast_and_pinned(call):
    """The result on the fused path, which eval mode takes under no_grad, and on the oracle's."""
    with torch.no_grad():
        fast = call()
        with reference_path():
            return fast, call()


def same(a, b):
    return difference(a, b) <= EXACT


@contextmanager
def about_torch():
    try:
        yield
    except (AssertionError, RuntimeError, pytest.fail.Exception) as error:
        raise AssertionError(
            f"torch changed, not this project: torch {torch.__version__} no longer behaves as stated.\n{error}"
        ) from error


@clause("quirk.paths-agree-on-ordinary-masks", source="torch.nn.TransformerEncoderLayer")
@about_torch()
def test_the_fast_path_is_usually_right(impl):
    """With boolean masks that leave each query a key, torch's fast path equals its plain one."""
    layer = encoder().layers[0]
    assert same(*fast_and_pinned(lambda: layer(X, CAUSAL, RIGHT_PADDING)))


@clause("quirk.float32-mask-misleads-float64", source="torch.nn.Transformer.generate_square_subsequent_mask")
@about_torch()
def test_a_float32_mask_on_a_float64_model(impl):
    """The default kernel silently misreads a float32 mask on a float64 model; the pinned path reads it correctly."""
    module, mask = attention(), nn.Transformer.generate_square_subsequent_mask(LENGTH)
    right = module(X, X, X, attn_mask=CAUSAL)[0]
    default, pinned = fast_and_pinned(lambda: module(X, X, X, attn_mask=mask, need_weights=False)[0])
    assert same(pinned, right)
    assert not same(default, right)


@clause("quirk.fast-path-blocks-any-float", source="torch.nn.TransformerEncoderLayer")
@about_torch()
def test_a_finite_float_mask_on_the_fast_path(impl):
    """The encoder layer's fast path takes every non-zero entry of a float mask as blocked, instead of adding it."""
    layer = encoder().layers[0]
    fast, pinned = fast_and_pinned(lambda: layer(X, -CAUSAL.double()))
    assert same(fast, layer(X, CAUSAL))
    assert not same(fast, pinned)


@clause("quirk.fast-path-ignores-tanh-gelu", source="torch.nn.TransformerEncoderLayer")
@about_torch()
def test_approximate_gelu_on_the_fast_path(impl):
    """Given nn.GELU("tanh"), the encoder layer's fast path computes the exact GELU."""
    layer, exact = (encoder(activation=activation).layers[0] for activation in (nn.GELU("tanh"), "gelu"))
    fast, pinned = fast_and_pinned(lambda: layer(X))
    assert same(fast, exact(X))
    assert not same(fast, pinned)


@clause("quirk.decoder-forgets-a-module-activation", source="torch.nn.TransformerDecoder")
@about_torch()
def test_an_activation_module_in_a_decoder_stack(impl):
    """A decoder stack runs ReLU when its layer was given an activation as a module; a function survives."""

    def output(activation):
        layer = nn.TransformerDecoderLayer(WIDTH, HEADS, **LAYER, activation=activation)
        return ready(nn.TransformerDecoder(layer, 1))(X, X)

    assert same(output(nn.GELU()), output("relu"))
    assert not same(output(nn.functional.gelu), output("relu"))


@clause("quirk.fast-path-zeroes-padding", source="torch.nn.TransformerEncoder")
@about_torch()
def test_padded_positions_on_the_nested_path(impl):
    """The encoder's fast path returns zeros at right-padded positions, which its plain path computes like any other."""
    stack = encoder()
    fast, pinned = fast_and_pinned(lambda: stack(X, src_key_padding_mask=RIGHT_PADDING))
    assert same(fast[~RIGHT_PADDING], pinned[~RIGHT_PADDING])
    assert not fast[RIGHT_PADDING].any()
    assert pinned[RIGHT_PADDING].all()


@clause("quirk.empty-row-depends-on-need-weights", source="torch.nn.MultiheadAttention")
@about_torch()
def test_a_fully_masked_row(impl):
    """A query with no key to see gives NaN when weights are requested, and the output bias when they are not."""
    module, everything = attention(), torch.ones(2, LENGTH, dtype=torch.bool)
    assert module(X, X, X, everything, need_weights=True)[0].isnan().all()
    assert same(module(X, X, X, everything, need_weights=False)[0], module.out_proj.bias.expand_as(X))


@clause("quirk.fast-path-spreads-nan", source="torch.nn.TransformerEncoder")
@about_torch()
def test_left_padding_under_a_causal_mask(impl):
    """With left padding and a causal mask, the encoder's fast path gives NaN at real positions; the plain one not."""
    stack, padding = encoder(), RIGHT_PADDING.flip(1)
    fast, pinned = fast_and_pinned(lambda: stack(X, CAUSAL, padding))
    assert fast[~padding].isnan().any()
    assert pinned.isfinite().all()


@clause("quirk.is-causal-alone-masks-nothing", source="torch.nn.MultiheadAttention")
@about_torch()
def test_is_causal_without_a_mask(impl):
    """`is_causal=True` without a mask raises on the plain path, and is silently ignored on the fast one."""
    module = attention()
    with pytest.raises(RuntimeError, match="attn_mask"):
        module(X, X, X, is_causal=True)
    with torch.no_grad():
        assert same(module(X, X, X, is_causal=True)[0], module(X, X, X)[0])


@clause("quirk.is-causal-overrides-the-mask", source="torch.nn.MultiheadAttention")
@about_torch()
def test_is_causal_with_another_mask(impl):
    """With `is_causal=True` and a mask that is not causal, `need_weights` decides which of the two is obeyed."""
    module, other = attention(), additive(CAUSAL.T)
    hinted = {"attn_mask": other, "is_causal": True}
    assert same(module(X, X, X, **hinted, need_weights=False)[0], module(X, X, X, attn_mask=CAUSAL)[0])
    assert same(module(X, X, X, **hinted, need_weights=True)[0], module(X, X, X, attn_mask=other)[0])
