"""The tutorial's whole model: its data flow, its next-word head and its training."""

import copy

import torch

from transformer_spec.core.clause import clause
from transformer_spec.spec.doubles import PAD, assert_equal, randomised, seeded, sentences, small_transformer


def inputs():
    return sentences([4, 1]), sentences([2, 3], seed=1)


@clause("head.reads-the-whole-decoder-output", source="tutorial §2.2", claims=[89, 114, 115, 116, 117, 118, 135])
def test_the_model_is_embeddings_positions_stacks_and_head(impl):
    """The logits are one Linear over the flattened decoder output, from embedded, position-encoded inputs."""
    model, (src, tgt) = small_transformer(impl), inputs()
    with seeded():
        shapes = (6, 6), (5, 5), (5, 6), (2, 6), (2, 5), (2, 6)
        masks = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    src_mask, tgt_mask, memory_mask, src_padding, tgt_padding, memory_padding = masks
    pe = model.position_encoding.pe
    memory = model.encoder(model.src_word_emb(src.T) + pe[:6], src_mask, src_padding)
    output = model.decoder(
        model.tgt_word_emb(tgt.T) + pe[:5], memory, tgt_mask, memory_mask, tgt_padding, memory_padding
    )
    assert_equal(model(src, tgt, *masks), model.generator(torch.cat(list(output), dim=1)))


@clause("head.source-padding-masks-cross-attention", source="tutorial §3.1", claims=[152])
def test_source_padding_also_masks_the_memory(impl):
    """Unless `memory_key_padding_mask` is given, `src_key_padding_mask` masks cross-attention too."""
    model, (src, tgt) = small_transformer(impl), inputs()
    padded = src == PAD
    expected = model(src, tgt, src_key_padding_mask=padded, memory_key_padding_mask=padded)
    assert_equal(model(src, tgt, src_key_padding_mask=padded), expected)


@clause("head.returns-logits", source="tutorial §2.2", claims=[119])
def test_the_model_returns_logits(impl):
    """The model leaves the softmax to its caller, so a label 1000 below the best word has a loss of 1000."""
    model, (src, tgt) = small_transformer(impl), inputs()
    with torch.no_grad():
        model.generator.weight.zero_()
        model.generator.bias.zero_()[4] = 1000
    logits = model(src, tgt)
    assert_equal(logits.softmax(dim=-1)[:, 4], torch.ones(2, dtype=torch.float64))
    assert torch.nn.functional.cross_entropy(logits, torch.tensor([3, 5])).item() == 1000


@clause("head.attention-maps-on-request", source="tutorial §1.1")
def test_attention_maps_are_those_of_the_forward_pass(impl):
    """`attention_maps` gives the weights of every attention in one pass, in eval mode, and leaves no trace."""
    model, (src, tgt) = small_transformer(impl), inputs()
    first = model.src_word_emb(src.T) + model.position_encoding.pe[:6]
    _, expected = model.encoder.layers[0].self_attn(first, first, first, src == PAD, need_weights=True)
    maps = impl.attention_maps(model.train(), src, tgt, src_key_padding_mask=src == PAD)
    assert [(name, weights.shape) for name, weights in maps.items()] == [
        *((f"encoder.layers.{i}.self_attn", (2, 2, 6, 6)) for i in range(2)),
        *(
            (f"decoder.layers.{i}.{name}", (2, 2, 5, keys))
            for i in range(3)
            for name, keys in (("self_attn", 5), ("multihead_attn", 6))
        ),
    ]
    assert model.training
    model(src.flip(1), tgt)
    assert_equal(maps["encoder.layers.0.self_attn"], expected)


@clause("training.is-adam-on-the-next-word-loss", source="tutorial §2.3")
def test_training_minimises_cross_entropy_under_the_settings_masks(impl):
    """Training is Adam on the cross-entropy of all 12 examples, with dropout on and the setting's masks."""
    english, chinese = impl.Dictionary(impl.en_dict), impl.Dictionary(impl.cn_dict)
    src, tgt_in, tgt_out, _, _ = impl.Dataset(english, chinese, impl.sentence_pair_demo, 8, 9).get_batch(12)
    for masking in impl.MASKINGS:
        model = randomised(impl.Transformer(15, 18, 9, 6, 2, 1, 1, 7))
        expected = copy.deepcopy(model).train()
        optimizer = torch.optim.Adam(expected.parameters(), lr=5e-3)
        with seeded(7):
            for _ in range(2):
                optimizer.zero_grad()
                logits = expected(src, tgt_in, **impl.masks_for(masking, src, tgt_in))
                (-logits.log_softmax(dim=-1)[range(12), tgt_out].mean()).backward()
                optimizer.step()
        assert impl.train_demo(7, masking, model=model, steps=2) is model
        assert_equal(model(src, tgt_in), expected.eval()(src, tgt_in))


@clause("training.survives-extreme-logits", source="erratum E13")
def test_training_stays_finite_when_a_label_is_hopeless(impl):
    """A label whose probability underflows to zero still gives a finite step towards it."""
    model = impl.demo_model()
    with torch.no_grad():
        model.generator.bias.zero_()[6] = 1000
    impl.train_demo(model=model, steps=1)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert model.generator.bias[6] < 1000


@clause("training.follows-its-seed", source="torch.manual_seed")
def test_the_seed_alone_decides_training(impl):
    """The seed alone decides the trained weights, and the caller's random state is left as it was."""
    with seeded(1):
        state = torch.get_rng_state()
        first = impl.train_demo(steps=1)
        assert torch.equal(torch.get_rng_state(), state)
    with seeded(2):
        assert_equal(impl.train_demo(0, "none", steps=1).state_dict(), first.state_dict())
    assert not torch.equal(impl.train_demo(1, steps=1).generator.weight, first.generator.weight)
