"""The whole tutorial model against torch.nn, from token ids to logits."""

import itertools

import torch

from transformer_spec.conformance.tutorial import PAD, torch_masks, torch_results
from transformer_spec.core.clause import clause
from transformer_spec.core.compare import assert_same
from transformer_spec.core.weights import randomise

SIZES = {
    "src_vocab_size": 15,
    "tgt_vocab_size": 18,
    "tgt_sequence_size": 5,
    "word_emb_dim": 8,
    "nhead": 2,
    "num_encoder_layers": 2,
    "num_decoder_layers": 3,
    "dim_feedforward": 12,
}


@clause("torch.same-whole-model", source="tutorial §2.2; torch.nn.Transformer", claims=[39, 91, 114, 116, 117])
def test_the_model_is_torchs_between_embeddings_and_a_head(impl):
    """Under random weights, the logits and every gradient equal those of embeddings + table + nn.Transformer + head."""
    generator = torch.Generator().manual_seed(0)
    src, tgt = (torch.randint(3, 15, (3, length), generator=generator) for length in (7, 5))
    src[0, 4:] = src[1, 6:] = tgt[1, 2:] = tgt[2, 4:] = PAD
    upstream = torch.randn(3, 18, generator=generator, dtype=torch.float64)

    # Every mask argument at once and all different, so that no two can be confused.
    shapes = {"src": (7, 7), "tgt": (5, 5), "memory": (5, 7)}
    shapes |= {"src_key_padding": (3, 7), "tgt_key_padding": (3, 5), "memory_key_padding": (3, 7)}
    six = {f"{name}_mask": torch.randn(shape, generator=generator).double() for name, shape in shapes.items()}
    settings = [(impl.masks_for(masking, src, tgt), torch_masks(masking, src, tgt)) for masking in impl.MASKINGS]

    for options, (our_masks, their_masks) in itertools.product([{}, {"fused": True}], [*settings, (six, six)]):
        model = impl.Transformer(**SIZES, **options).double().eval()
        parameters = dict(model.named_parameters())
        randomise(parameters.values(), seed=1)
        ours = model(src, tgt, **our_masks)
        theirs = torch_results(SIZES, model.state_dict(keep_vars=True), src, tgt, their_masks)["logits"]
        assert_same(ours, theirs)
        gradients = (
            torch.autograd.grad(y, [*parameters.values()], upstream, materialize_grads=True) for y in (ours, theirs)
        )
        assert_same(*(dict(zip(parameters, each, strict=True)) for each in gradients))
