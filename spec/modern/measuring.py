"""What the clauses ask about an attention of `impl.modern`, measured in passes of the whole model."""

from contextlib import ExitStack

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from transformer_spec.core.measured import Measured

LENGTH = 9  # beyond every window that the subjects have
LONG = 300  # beyond the positions that bfloat16 can tell apart


class Products(TorchFunctionMode):
    """Records the operands of each `@`. A layer has two: queries with keys, then weights with values."""

    def __init__(self):
        super().__init__()
        self.operands = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (Tensor.matmul, Tensor.__matmul__):
            self.operands.append(args)
        return function(*args, **kwargs or {})


def measure(package, model):
    config = model.config
    key_of, value_of = groups(model)
    return tuple(
        Measured(f"layer {layer}", key_of[layer], value_of[layer], reach, config.window, turn)
        for layer, (reach, turn) in enumerate(zip(reaches(package, model), turns(model), strict=True))
    )


def observe(model, shape, projected=None, **arguments):
    """Each layer's queries, keys, weights and values, while every projection returns `projected(its width)`."""
    with ExitStack() as hooks, torch.no_grad(), Products() as products:
        for attention in [layer.attention for layer in model.layers] if projected else []:
            for linear in (attention.query, attention.key, attention.value):
                hook = linear.register_forward_hook(lambda _, __, old: projected(old.size(-1)).to(old).expand_as(old))
                hooks.enter_context(hook)
        model(torch.zeros(shape, dtype=torch.long), **arguments)
    scoring, mixing = products.operands[::2], products.operands[1::2]
    return [(q, k.mT, weights, v) for (q, k), (weights, v) in zip(scoring, mixing, strict=True)]


def groups(model):
    """Each head is filled with its own number, and nothing turns at position 0."""
    layers = observe(model, (1, 1), lambda width: torch.arange(width) // model.config.head_width)
    key_of = [tuple(k[0, :, 0, 0].long().tolist()) for _, k, _, _ in layers]
    value_of = [tuple(v[0, :, 0, 0].long().tolist()) for _, _, _, v in layers]
    return key_of, value_of


def turns(model):
    """Row f of the batch holds the unit vector of feature f, in every head and at every position."""
    features = model.config.head_width
    units = torch.eye(features)[:, None]
    layers = observe(model, (features, LONG), lambda width: units.repeat(1, 1, width // features))
    return [(q[:, 0].permute(1, 2, 0), k[:, 0].permute(1, 2, 0)) for q, k, _, _ in layers]


def reaches(package, model):
    """With no mask, with a mask that hides nothing, and after cached tokens. Scores are zero, so none underflows."""
    cache = package.Cache()
    observe(model, (1, LENGTH - 2), cache=cache)
    ways = [
        observe(model, (1, LENGTH), torch.zeros),
        observe(model, (1, LENGTH), torch.zeros, key_padding_mask=torch.zeros(1, LENGTH, dtype=torch.bool)),
        observe(model, (1, 2), torch.zeros, cache=cache),
    ]
    return [tuple(weights[0, 0] > 0 for _, _, weights, _ in layer) for layer in zip(*ways, strict=True)]
