"""The whole tutorial model against torch.nn, from token ids to logits."""

import torch
from hypothesis import example
from hypothesis import strategies as st

from transformer_spec.conformance.tutorial import PAD, torch_masks, torch_results
from transformer_spec.core.case import Sizes, draw_padding
from transformer_spec.core.clause import clause
from transformer_spec.core.compare import assert_same
from transformer_spec.core.weights import randomise
from transformer_spec.spec.doubles import seeded
from transformer_spec.spec.examples import SEEDS, SHAPES, SIZES, for_all
from transformer_spec.spec.subjects import Shape


@clause("torch.same-whole-model", source="tutorial §2.2; torch.nn.Transformer", claims=[39, 91, 114, 116, 117])
@for_all(shape=SHAPES, sizes=SIZES, seed=SEEDS, fused=st.booleans())
@example(shape=Shape(), sizes=Sizes(), seed=0, fused=False)
@example(shape=Shape(), sizes=Sizes(), seed=0, fused=True)
def test_the_model_is_torchs_between_embeddings_and_a_head(impl, shape, sizes, seed, fused):
    """Under random weights, the logits and every gradient equal those of embeddings + table + nn.Transformer + head."""
    generator = torch.Generator().manual_seed(seed)
    rows, targets, sources = sizes.batch, sizes.length, sizes.memory_length
    src, tgt = (torch.randint(3, 15, (rows, length), generator=generator) for length in (sources, targets))
    src, tgt = (ids.masked_fill(draw_padding(*ids.shape, ["right"], generator), PAD) for ids in (src, tgt))
    upstream = torch.randn(rows, 18, generator=generator, dtype=torch.float64)
    arguments = {"src_vocab_size": 15, "tgt_vocab_size": 18, "tgt_sequence_size": targets, "nhead": shape.heads}
    arguments |= {"word_emb_dim": shape.width, "dim_feedforward": shape.hidden}
    arguments |= {"num_encoder_layers": shape.depth, "num_decoder_layers": shape.depth + 1}

    # Every mask argument at once and all different, so that no two can be confused.
    shapes = {"src": (sources, sources), "tgt": (targets, targets), "memory": (targets, sources)}
    shapes |= {f"{name}_key_padding": (rows, keys) for name, (_, keys) in shapes.items()}
    six = {f"{name}_mask": torch.randn(size, generator=generator).double() for name, size in shapes.items()}
    settings = [(impl.masks_for(masking, src, tgt), torch_masks(masking, src, tgt)) for masking in impl.MASKINGS]

    with seeded(seed):
        model = impl.Transformer(**arguments, fused=fused).double().eval()
    parameters = dict(model.named_parameters())
    randomise(parameters.values(), seed + 1)
    for our_masks, their_masks in [*settings, (six, six)]:
        ours = model(src, tgt, **our_masks)
        theirs = torch_results(arguments, model.state_dict(keep_vars=True), src, tgt, their_masks)["logits"]
        assert_same(ours, theirs)
        gradients = (
            torch.autograd.grad(y, [*parameters.values()], upstream, materialize_grads=True) for y in (ours, theirs)
        )
        assert_same(*(dict(zip(parameters, each, strict=True)) for each in gradients))
