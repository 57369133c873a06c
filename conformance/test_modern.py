"""`impl.modern` equals torch's own operators, part by part and as a whole, and its golden."""

import torch
from hypothesis import example
from hypothesis import strategies as st
from torch import nn

from transformer_spec.conformance import modern as oracle
from transformer_spec.core.clause import clause
from transformer_spec.core.compare import EXACT, assert_same, difference
from transformer_spec.golden import modern as golden
from transformer_spec.spec.doubles import seeded
from transformer_spec.spec.examples import SEEDS, for_all
from transformer_spec.spec.modern.subjects import SIZES, small_decoder, tokens

ROWS, LENGTHS = st.integers(1, 4), st.integers(1, 12)
DESIGNS = st.fixed_dictionaries({"key_heads": st.sampled_from([1, 2, 3, 6]), "window": st.none() | st.integers(1, 9)})


def vectors(*shape):
    with seeded():
        return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def weights_of(module):
    return dict(module.named_parameters(remove_duplicate=False))


def assert_same_with_gradients(ours, theirs, leaves):
    assert_same(ours, theirs)
    upstream = vectors(*ours.shape).detach()

    def gradients(output):
        found = torch.autograd.grad(output, list(leaves.values()), upstream, materialize_grads=True)
        return dict(zip(leaves, found, strict=True))

    assert_same(gradients(ours), gradients(theirs))


@clause("modern.norm-is-torchs", source="torch.nn.RMSNorm", met_in="modern/model.py:RMSNorm")
def test_the_norm_is_torchs(impl):
    """The norm has the outputs and gradients of `nn.RMSNorm`, also on inputs so small that its epsilon counts."""
    ours, theirs = small_decoder(impl.modern).norm, nn.RMSNorm(10, eps=1e-5)
    theirs.weight, x = ours.weight, vectors(3, 7, 10)
    for scale in (1, 1e-3):
        assert_same_with_gradients(ours(x * scale), theirs(x * scale), weights_of(ours) | {"x": x})


@clause("modern.rotation-is-torchs", source="torch.onnx.ops.rotary_embedding", met_in="modern/attention.py:rotate")
def test_the_rotation_is_torchs(impl):
    """The rotation equals ONNX's operator, which has no gradient, and has the gradient of a complex product."""
    x, positions = vectors(3, 7, 8), torch.arange(7)
    ours = impl.modern.rotate(x, positions, 10_000)
    angles = positions[:, None] * torch.tensor([1, 0.1, 0.01, 0.001], dtype=torch.float64).expand(3, 1, 4)
    assert_same(ours, torch.onnx.ops.rotary_embedding(x.detach(), angles.cos(), angles.sin(), num_heads=1))
    assert_same_with_gradients(ours, oracle.rotate(x), {"x": x})


@clause(
    "modern.attention-is-torchs",
    source="torch.nn.functional.scaled_dot_product_attention",
    met_in="modern/attention.py:Attention",
)
@for_all(rows=ROWS, length=LENGTHS, design=DESIGNS)
@example(rows=3, length=7, design={"key_heads": 1, "window": None})
@example(rows=3, length=7, design={"key_heads": 2, "window": 1})
@example(rows=3, length=7, design={"key_heads": 3, "window": 4})
@example(rows=3, length=7, design={"key_heads": 6, "window": 7})
def test_the_attention_is_torchs(impl, rows, length, design):
    """Attention has the outputs and gradients of torch's with `enable_gqa`, for any groups and window."""
    ours, x = small_decoder(impl.modern, **design).layers[0].attention, vectors(rows, length, 10)
    theirs = oracle.attention(x, weights_of(ours), 8, design["window"])
    assert_same_with_gradients(ours(x), theirs, weights_of(ours) | {"x": x})


@clause("modern.swiglu-is-torchs", source="torch.nn.functional.glu", met_in="modern/model.py:SwiGLU")
def test_the_feed_forward_is_torchs(impl):
    """The feed-forward has the outputs and gradients of `glu` on [gate * up, gate]."""
    ours, x = small_decoder(impl.modern).layers[0].feed_forward, vectors(3, 7, 10)
    assert_same_with_gradients(ours(x), oracle.swiglu(x, weights_of(ours)), weights_of(ours) | {"x": x})


@clause("modern.model-is-torchs", source="torch.nn.functional", met_in="modern/model.py:Decoder")
@for_all(rows=ROWS, length=LENGTHS, design=DESIGNS, seed=SEEDS)
@example(rows=3, length=7, design={}, seed=0)
@example(rows=3, length=7, design={"window": 3, "rotary_base": 50.0, "norm_eps": 0.1, "tied": True}, seed=0)
@example(rows=3, length=7, design={"key_heads": 1}, seed=0)
@example(rows=3, length=7, design={"key_heads": 6}, seed=0)
def test_the_model_is_torchs(impl, rows, length, design, seed):
    """With or without padding, the logits and their gradients are those of a decoder built from torch's operators."""
    model, ids = small_decoder(impl.modern, seed, **design), tokens(rows, length, seed)
    for padded in (None, tokens(rows, length, seed + 1) < 6):
        ours = model(ids, padded)
        assert ours.loss is None
        theirs = oracle.logits(ids, weights_of(model), padded=padded, **SIZES | design)
        assert_same_with_gradients(ours.logits, theirs, weights_of(model))


@clause("modern.loss-is-torchs", source="torch.nn.functional.nll_loss", met_in="modern/model.py:Decoder")
def test_the_loss_is_torchs(impl):
    """The loss is the mean negative log-likelihood of each next label, leaving out those of -100."""
    model, ids = small_decoder(impl.modern), tokens()
    for labels in (ids, tokens(seed=1).masked_fill(ids < 6, -100), ids.masked_fill(torch.arange(7) != 1, -100)):
        theirs = oracle.loss(oracle.logits(ids, weights_of(model), **SIZES), labels)
        assert_same_with_gradients(model(ids, labels=labels).loss, theirs, weights_of(model))


def results(package, config, weights, ids):
    model = package.Decoder(package.Config(**config)).double()
    model.load_state_dict(weights)
    logits, loss = model(ids, labels=ids)
    return {"logits": logits.detach(), "loss": loss.detach(), "generated": model.generate(ids, 6)}


def torch_results(config, weights, ids):
    weights = {name: weight.double() for name, weight in weights.items()}
    logits, generated = oracle.logits(ids, weights, **config), ids
    for _ in range(6):
        generated = torch.cat([generated, oracle.logits(generated, weights, **config)[:, -1:].argmax(-1)], 1)
    return {"logits": logits, "loss": oracle.loss(logits, ids), "generated": generated}


def differing(actual, expected):
    return [name for name, tensor in expected.items() if difference(actual[name], tensor) > EXACT]


@clause("golden.modern-decoder", source="this project", met_in="modern/model.py:Decoder")
def test_the_stored_decoder_gives_the_stored_results(impl):
    """From the stored weights, today's decoder and torch's operators give the stored logits, loss and greedy tokens."""
    stored = golden.read()
    given = stored.manifest["config"], stored.weights, stored.ids
    versions = f"written under torch {stored.manifest['torch']}, now {torch.__version__}"
    wrong = differing(torch_results(*given), stored.results)
    assert not wrong, f"torch no longer reproduces the golden's {wrong}: torch changed, or the file did ({versions})"
    wrong = differing(results(impl.modern, *given), stored.results)
    assert not wrong, f"torch still reproduces the golden's {wrong}: our code changed ({versions})"
