"""One pass of `impl.modern`: what it may read, its cache, its precision and the input that it refuses."""

import inspect
from dataclasses import FrozenInstanceError

import torch

from transformer_spec.core.clause import clause
from transformer_spec.spec.doubles import assert_equal, assert_refuses, randomised, seeded
from transformer_spec.spec.modern.subjects import SIZES, small_decoder, tokens

LLAMA, OURS = "Touvron et al., LLaMA §2.2", "this project"
PADDED = torch.tensor([[1, 1, 0, 0, 0, 0, 0], [0, 0, 0, 1, 0, 0, 0], [0, 0, 0, 0, 1, 1, 1]]).bool()


@clause("modern.is-causal", source=LLAMA, met_in="modern/attention.py:blocked_keys")
def test_a_position_reads_only_its_own_past(impl):
    """The logits of a prefix are the first logits of the whole row, whatever the other rows hold."""
    model, ids = small_decoder(impl.modern), tokens()
    for length in range(1, 8):
        assert_equal(model(ids[1:2, :length]).logits, model(ids).logits[1:2, :length])


@clause("modern.padding-is-invisible", source=OURS, met_in="modern/attention.py:blocked_keys")
def test_padding_is_invisible(impl):
    """Padded tokens change no other position, and a row padded at either end gets the logits that it gets alone."""
    for window in (None, 3):
        model, ids = small_decoder(impl.modern, window=window), tokens()
        logits = model(ids, PADDED).logits
        assert logits.isfinite().all()
        assert_equal(model(ids.where(~PADDED, tokens(seed=1)), PADDED).logits[~PADDED], logits[~PADDED])
        assert_equal(logits[:1, 2:], model(ids[:1, 2:]).logits)
        assert_equal(logits[2:, :4], model(ids[2:, :4]).logits)


@clause("modern.cache-equals-one-pass", source=OURS, met_in="modern/attention.py:Attention")
def test_any_split_gives_the_logits_of_one_pass(impl):
    """Fed through a cache in chunks of any sizes, a batch gets the logits of one pass, windowed and padded too."""
    for window in (None, 3):
        model, ids = small_decoder(impl.modern, window=window), tokens()
        for ends in ([7], [1, 2, 3, 4, 5, 6, 7], [4, 5, 7], [2, 7]):
            cache, spans = impl.modern.Cache(), zip([0, *ends], ends, strict=False)
            chunks = [model(ids[:, start:end], PADDED[:, :end], cache).logits for start, end in spans]
            assert_equal(torch.cat(chunks, dim=1), model(ids, PADDED).logits)


@clause("modern.cache-holds-each-key-once", source="Ainslie et al., GQA §2.2", met_in="modern/attention.py:Attention")
def test_the_cache_holds_key_heads(impl):
    """The cache holds one key and one value for each group of heads, and not one for each head."""
    cache = impl.modern.Cache()
    small_decoder(impl.modern)(tokens(), cache=cache)
    assert [tensor.shape for pair in cache.seen.values() for tensor in pair] == [(3, 2, 7, 8)] * 4


@clause("modern.half-precision-keeps-positions", source=OURS, met_in="modern/attention.py:rotate")
def test_angles_are_precise_in_half_precision(impl):
    """In half precision, a vector at position 30,001 turns as it does in float64, but for the result's rounding."""
    x, positions = torch.ones(2, 8), torch.tensor([257, 30_001])
    for dtype in (torch.bfloat16, torch.float16):
        turned, exact = (impl.modern.rotate(x.to(each), positions, 10_000) for each in (dtype, torch.float64))
        torch.testing.assert_close(turned, exact.to(dtype), rtol=0, atol=1e-2)


@clause("modern.half-precision-norm-does-not-overflow", source=OURS, met_in="modern/model.py:RMSNorm")
def test_the_norm_squares_in_float32(impl):
    """In float16, a new norm turns features of 1000 into features of 1."""
    norm = impl.modern.RMSNorm(impl.modern.Config(**SIZES)).half()
    torch.testing.assert_close(norm(torch.full((10,), 1000.0).half()), torch.ones(10).half())


@clause("modern.ties-on-request", source="Press and Wolf, 2017", met_in="modern/model.py:Decoder")
def test_the_head_is_tied_on_request(impl):
    """The head and the embedding are one parameter with `tied`, and two without it."""
    tied, apart = small_decoder(impl.modern, tied=True), small_decoder(impl.modern)
    assert tied.head.weight is tied.embedding.weight
    assert apart.head.weight is not apart.embedding.weight


@clause("modern.experts-are-the-routers-best", source="Jiang et al., Mixtral §2.1", met_in="modern/experts.py:Mixture")
def test_a_mixture_weighs_the_best_experts(impl):
    """A mixture sums a token's best experts by their renormalised probabilities, and needs at least two to choose."""
    config = impl.modern.Config(**SIZES)
    for experts, top in ((5, 2), (3, 3)):
        with seeded():
            mixture, x = randomised(impl.modern.Mixture(config, experts, top)), torch.randn(3, 7, 10).double()
        for token, output in zip(x.flatten(0, 1), mixture(x).flatten(0, 1), strict=True):
            odds = (mixture.router.weight @ token).exp()
            best = odds.argsort()[-top:]
            assert_equal(output, sum(odds[each] * mixture.experts[each](token) for each in best) / odds[best].sum())
    for top in (1, 4):
        message = f"top is {top}, expected 2 to experts=3; a lone share is 1 and teaches nothing"
        assert_refuses(message, impl.modern.Mixture, config, 3, top)


@clause("modern.refuses-bad-sizes", source=OURS, met_in="modern/config.py:Config")
def test_bad_sizes_are_refused(impl):
    """A size that is not positive, heads that do not fall into groups and an odd head width are refused by name."""
    refusals = {
        "key_heads is 4, expected a divisor of heads=6": {"key_heads": 4},
        "head_width is 7, expected an even number, as features turn in pairs": {"head_width": 7},
        "depth is -1, expected a positive number": {"depth": -1},
    }
    for name in [*SIZES, "window", "rotary_base", "norm_eps"]:
        refusals[f"{name} is 0, expected a positive number"] = {name: 0}
    for message, sizes in refusals.items():
        assert_refuses(message, impl.modern.Config, **SIZES | sizes)


@clause("modern.sizes-are-named-and-fixed", source=OURS, met_in="modern/config.py:Config")
def test_sizes_are_given_by_name_and_stay(impl):
    """Sizes are given by name, so that no two are swapped, and cannot be changed once they have been checked."""
    kinds = {parameter.kind for parameter in inspect.signature(impl.modern.Config).parameters.values()}
    assert kinds == {inspect.Parameter.KEYWORD_ONLY}
    config = impl.modern.Config(**SIZES)
    assert_refuses("cannot assign to field 'heads'", setattr, config, "heads", 5, error=FrozenInstanceError)


@clause("modern.refuses-bad-arguments", source=OURS, met_in="modern/model.py:Decoder")
def test_bad_arguments_are_refused(impl):
    """Ids, a mask or labels that do not fit are refused by name, and the cache stays as it was."""
    model, ids, cache = small_decoder(impl.modern), tokens(), impl.modern.Cache()
    model(ids[:, :2], cache=cache)
    only_first = torch.full_like(ids, -100).index_fill(1, torch.tensor(0), 5)
    refusals = {
        "ids has shape [7], expected [batch, length]": {"ids": ids[0]},
        "length is 0, expected at least 1": {"ids": ids[:, :0]},
        "key_padding_mask has shape [3, 7], expected [batch=3, key=9]": {"key_padding_mask": PADDED},
        "labels has shape [3, 6], expected [batch=3, length=7]": {"labels": ids[:, 1:]},
        "labels has nothing to score after its first position, so the loss would be NaN": {"labels": only_first},
    }
    for message, arguments in refusals.items():
        assert_refuses(message, model, **{"ids": ids, "cache": cache} | arguments)
    message = "key_padding_mask has dtype torch.int64, expected bool (True = padding)"
    assert_refuses(message, model, ids, PADDED.long(), cache, error=TypeError)
    assert [cache.length(layer.attention) for layer in model.layers] == [2, 2]
