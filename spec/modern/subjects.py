"""`impl.modern` as a subject, and small decoders for the clauses about it alone."""

import torch

from transformer_spec.core.clause import Need
from transformer_spec.core.subject import Subject
from transformer_spec.core.weights import randomise
from transformer_spec.impl import modern
from transformer_spec.spec.doubles import seeded
from transformer_spec.spec.modern.measuring import measure

SIZES = {"vocab_size": 19, "width": 10, "depth": 2, "heads": 6, "key_heads": 2, "head_width": 8, "hidden": 14}


def small_decoder(package, seed=0, **options):
    """In float64, with random weights and no two sizes alike."""
    with seeded():
        model = package.Decoder(package.Config(**SIZES | options)).double().eval()
    randomise(model.parameters(), seed)
    return model


def tokens(batch=3, length=7, seed=0):
    return torch.randint(SIZES["vocab_size"], (batch, length), generator=torch.Generator().manual_seed(seed))


def as_subject(model, sizes, **parts):
    def call(case):
        return model(case.x, case.padding.get("x")).logits

    masks = {"padded": ("x",), "sides": ("right", "inner"), "causal": True, "offers": frozenset({Need.DOUBT})}
    return Subject(model, "model", call, {"x": SIZES["vocab_size"]}, sizes=sizes, **masks, **parts)


def decoder(shape, sizes, seed, package=modern):
    heads = {"heads": 2 * shape.heads, "key_heads": shape.heads, "head_width": 2 * shape.head_width}
    model = small_decoder(package, seed, width=shape.width, depth=shape.depth, window=sizes.length, **heads)
    return as_subject(model, sizes, measured=measure(package, model))


def with_experts(shape, sizes, seed, mixture=modern.Mixture):
    model = small_decoder(modern, width=shape.width, depth=shape.depth, hidden=shape.hidden)
    with seeded(seed):
        for layer in model.layers:
            layer.feed_forward = mixture(model.config, experts=4, top=2).double()
    return as_subject(model, sizes, mixtures=tuple(layer.feed_forward for layer in model.layers))


SUBJECTS = {"modern": decoder, "modern-experts": with_experts}
