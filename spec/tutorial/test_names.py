"""Code written against the tutorial finds its names, arguments and attributes."""

import inspect

import torch
from torch import nn

from transformer_spec.core.clause import clause
from transformer_spec.spec.doubles import assert_equal, randomised, sentences, small_transformer

DECODER_MASKS = "tgt_mask=None, memory_mask=None, tgt_key_padding_mask=None, memory_key_padding_mask=None"


def signature(function):
    """The arguments that may be given by position. Whatever the tutorial lacks must be optional and keyword-only."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    assert all(p.default is not p.empty for p in parameters if p.kind is p.KEYWORD_ONLY)
    return ", ".join(str(p.replace(annotation=p.empty)) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)


def shapes(module):
    return {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}


def attentions(impl, module):
    return [part for part in module.modules() if isinstance(part, impl.MultiheadAttention)]


@clause("names.constructors-are-the-tutorials", source="tutorial §1", claims=[26, 51, 56, 75, 84, 99])
def test_constructors_take_the_tutorials_arguments(impl):
    """Every constructor takes the tutorial's arguments, in its order and with its defaults."""
    layer = "word_emb_dim, nhead, dim_feedforward=2048, dropout_prob=0.1"
    assert signature(impl.MultiheadAttention) == "word_emb_dim, nheads, dropout_prob=0.0"
    assert signature(impl.TransformerEncoderLayer) == signature(impl.TransformerDecoderLayer) == layer
    assert signature(impl.TransformerEncoder) == "encoder_layer, num_layers, norm"
    assert signature(impl.TransformerDecoder) == "decoder_layer, num_layers, norm"
    assert signature(impl.PositionalEncoding) == "word_emb_dim, dropout=0.1, max_len=5000"
    assert signature(impl.Transformer) == (
        "src_vocab_size, tgt_vocab_size, tgt_sequence_size, word_emb_dim=32, nhead=1,"
        " num_encoder_layers=2, num_decoder_layers=2, dim_feedforward=128, dropout_prob=0.1"
    )
    assert signature(impl.Dataset) == "src_dict, tgt_dict, corpus, src_sequence_size=8, tgt_sequence_size=8"


@clause("names.calls-are-the-tutorials", source="tutorial §1, §2", claims=[29, 54, 59, 78, 86, 123, 134])
def test_calls_take_the_tutorials_arguments(impl):
    """Every forward, `get_batch` and `infer_with_transformer` takes the tutorial's arguments and defaults."""
    assert signature(impl.MultiheadAttention.forward) == "query, key, value, key_padding_mask=None, attn_mask=None"
    assert signature(impl.TransformerEncoderLayer.forward) == "src, src_mask=None, src_key_padding_mask=None"
    assert signature(impl.TransformerEncoder.forward) == "src, mask=None, src_key_padding_mask=None"
    assert signature(impl.TransformerDecoderLayer.forward) == f"tgt, memory, {DECODER_MASKS}"
    assert signature(impl.TransformerDecoder.forward) == f"tgt, memory, {DECODER_MASKS}"
    assert signature(impl.PositionalEncoding.forward) == "x"
    assert signature(impl.Transformer.forward) == (
        "src, tgt, src_mask=None, tgt_mask=None, memory_mask=None,"
        " src_key_padding_mask=None, tgt_key_padding_mask=None, memory_key_padding_mask=None"
    )
    assert signature(impl.Dataset.get_batch) == "batch_size=2, padding_str='<pad>', need_padding_mask=False"
    assert signature(impl.infer_with_transformer) == "model, src, tgt_dict, max_length=8"


@clause("names.attention-has-four-projections", source="tutorial §1.1", claims=[16, 19, 27, 28])
def test_attention_has_its_sizes_and_four_projections(impl):
    """Attention keeps its sizes as attributes and has four square projections with biases, for any head count."""
    for heads, head_dim in (1, 12), (4, 3), (12, 1):
        attention = impl.MultiheadAttention(12, heads, 0.25)
        sizes = attention.word_emb_dim, attention.num_heads, attention.head_dim, attention.dropout_prob
        assert sizes == (12, heads, head_dim, 0.25)
        assert shapes(attention) == {
            f"{name}_proj.{part}": shape
            for name in ("q_in", "k_in", "v_in", "out")
            for part, shape in (("weight", (12, 12)), ("bias", (12,)))
        }


@clause("names.layers-have-the-tutorials-parts", source="tutorial §1.2, §1.3", claims=[45, 46, 47, 49, 52, 53, 76])
def test_layers_have_the_tutorials_parts(impl):
    """A layer has the tutorial's attentions, linears, default norms, ReLU and dropouts, all at one rate."""
    encoder = {"self_attn", "linear1", "dropout", "linear2", "norm1", "norm2", "dropout1", "dropout2"}
    decoder = encoder | {"multihead_attn", "norm3", "dropout3"}
    for build, names in (impl.TransformerEncoderLayer, encoder), (impl.TransformerDecoderLayer, decoder):
        layer = build(6, 2, 7, 0.25)
        parts = dict(layer.named_children())
        assert set(parts) == names
        assert layer.activation is torch.relu
        assert (layer.linear1.weight.shape, layer.linear2.weight.shape) == ((7, 6), (6, 7))
        for name, part in parts.items():
            if name.startswith("norm"):
                assert (part.eps, shapes(part)) == (1e-5, {"weight": (6,), "bias": (6,)})
            if name.startswith("dropout"):
                assert part.p == 0.25
            if name.endswith("attn"):
                assert (part.word_emb_dim, part.num_heads, part.dropout_prob) == (6, 2, 0.25)


@clause("names.stacks-hold-copies-of-one-layer", source="tutorial §1.2, §1.3", claims=[41, 57, 58, 66, 85])
def test_stacks_hold_equal_but_separate_copies(impl):
    """A stack holds `num_layers` copies of its layer, equal at first and sharing no storage, and its `norm`."""
    for build, layer in (
        (impl.TransformerEncoder, impl.TransformerEncoderLayer(6, 2, 7)),
        (impl.TransformerDecoder, impl.TransformerDecoderLayer(6, 2, 7)),
    ):
        norm = nn.LayerNorm(6)
        stack = build(layer, 3, norm)
        assert isinstance(stack.layers, nn.ModuleList)
        assert (len(stack.layers), stack.num_layers, stack.norm, stack.__constants__) == (3, 3, norm, ["norm"])
        for copy in stack.layers:
            assert_equal(copy.state_dict(), layer.state_dict())
        addresses = [parameter.data_ptr() for each in (layer, *stack.layers) for parameter in each.parameters()]
        assert len(set(addresses)) == len(addresses)


@clause("names.the-final-norm-is-optional", source="torch.nn.TransformerEncoder")
def test_a_stack_without_a_norm_returns_its_last_layers_output(impl):
    """With `norm=None`, a stack's output is that of its last layer."""
    x = torch.arange(36.0).double().sin().reshape(3, 2, 6)
    encoder = randomised(impl.TransformerEncoder(impl.TransformerEncoderLayer(6, 2, 7), 1, None))
    decoder = randomised(impl.TransformerDecoder(impl.TransformerDecoderLayer(6, 2, 7), 1, None))
    assert_equal(encoder(x), encoder.layers[0](x))
    assert_equal(decoder(x, x[:2]), decoder.layers[0](x, x[:2]))


@clause("names.the-table-is-a-buffer", source="tutorial §1.4", claims=[97, 100])
def test_the_table_is_saved_but_not_trained(impl):
    """`pe` is a buffer of shape (max_len, 1, width): saved, moved with the module, and never trained."""
    encoding = impl.PositionalEncoding(6, 0.25, 9)
    assert {name: tuple(table.shape) for name, table in encoding.state_dict().items()} == {"pe": (9, 1, 6)}
    assert (shapes(encoding), encoding.pe.requires_grad, encoding.pe.dtype) == ({}, False, torch.float32)
    assert encoding.dropout.p == 0.25
    assert torch.equal(impl.PositionalEncoding(6, max_len=4).pe, encoding.pe[:4])
    assert encoding.double().pe.dtype == torch.float64


@clause("names.the-table-is-exact-at-any-width", source="tutorial §1.4", claims=[94, 95, 96])
def test_the_table_is_rounded_once(impl):
    """At even and odd widths, the last of 5000 rows is the formula rounded once to float32."""
    for width in 1, 6, 7:
        angles = torch.tensor([4999 / 10000 ** (2 * (i // 2) / width) for i in range(width)], dtype=torch.float64)
        expected = torch.stack([angle.cos() if i % 2 else angle.sin() for i, angle in enumerate(angles)])
        torch.testing.assert_close(impl.PositionalEncoding(width).pe[-1, 0].double(), expected, rtol=0, atol=6e-8)


@clause("names.positions-take-either-layout", source="tutorial §1.4", claims=[92, 98, 102])
def test_positions_are_batch_first_unless_told_otherwise(impl):
    """Positional encoding is batch first; with `batch_first=False` it takes and returns the transpose."""
    x = torch.arange(36.0).reshape(2, 3, 6)
    encoding = impl.PositionalEncoding(6, 0.0, 3)
    assert_equal(encoding(x), x + encoding.pe[:, 0])
    assert_equal(impl.PositionalEncoding(6, 0.0, 3, batch_first=False)(x.transpose(0, 1)), encoding(x).transpose(0, 1))


@clause("names.the-model-is-built-as-asked", source="tutorial §2.2", claims=[117])
def test_the_model_has_the_tutorials_parts(impl):
    """The model has two embeddings, positions, two stacks with a final norm each, and a `generator`, sized as asked."""
    model = small_transformer(impl, dropout_prob=0.25)
    parts = {"src_word_emb", "tgt_word_emb", "position_encoding", "encoder", "decoder", "generator"}
    assert set(dict(model.named_children())) == parts
    assert (model.src_word_emb.weight.shape, model.tgt_word_emb.weight.shape) == ((11, 6), (13, 6))
    assert shapes(model.generator) == {"weight": (13, 30), "bias": (13,)}
    for stack, depth in (model.encoder, 2), (model.decoder, 3):
        assert [layer.linear1.out_features for layer in stack.layers] == [7] * depth
        assert shapes(stack.norm) == {"weight": (6,), "bias": (6,)}
    assert {(part.num_heads, part.dropout_prob) for part in attentions(impl, model)} == {(2, 0.25)}
    assert model.position_encoding.dropout.p == 0.25


@clause("names.blocks-compose-freely", source="tutorial §2", claims=[105])
def test_an_encoder_and_a_linear_make_a_model(impl):
    """The blocks compose freely: an embedding, positions, an encoder and a Linear are a trainable model."""
    encoder = impl.TransformerEncoder(impl.TransformerEncoderLayer(6, 2, 7), 2, nn.LayerNorm(6))
    positions = impl.PositionalEncoding(6, batch_first=False)
    model = randomised(nn.Sequential(nn.Embedding(11, 6), positions, encoder, nn.Linear(6, 13)))
    logits = model(sentences([3, 1]).T)
    logits.square().sum().backward()
    assert logits.shape == (5, 2, 13)
    assert model[0].weight.grad.abs().max() > 0


@clause("names.fused-attention-is-opt-in", source="torch.nn.functional.scaled_dot_product_attention")
def test_attention_is_written_out_unless_fused_is_asked_for(impl):
    """The tutorial's modules write attention out; `fused=True` sends every attention in them to torch's kernel."""

    class KernelCalls(torch.overrides.TorchFunctionMode):
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function is nn.functional.scaled_dot_product_attention
            return function(*args, **(kwargs or {}))

    x, ids = torch.ones(3, 2, 6), sentences([3, 1])
    for build, sizes, inputs, count in (
        (impl.MultiheadAttention, (6, 2), (x, x, x), 1),
        (impl.TransformerEncoderLayer, (6, 2, 7), (x,), 1),
        (impl.TransformerDecoderLayer, (6, 2, 7), (x, x), 2),
        (impl.Transformer, (11, 13, 5, 6), (ids, ids), 6),
    ):
        for options, expected in ({}, 0), ({"fused": True}, count):
            with KernelCalls() as calls:
                build(*sizes, **options)(*inputs)
            assert calls.count == expected
