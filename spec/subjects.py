"""`impl` as a subject, through an explicit map from its attribute names to roles."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from transformer_spec import impl
from transformer_spec.core.case import Sizes
from transformer_spec.core.clause import BLOCKS, MODEL, POSITIONAL, Need
from transformer_spec.core.design import Design, Stage, wire
from transformer_spec.core.formula import Attention, FeedForward, Norm, Sinusoid
from transformer_spec.core.subject import Subject
from transformer_spec.core.weights import Slot, randomise

DROPOUT = 0.2
PAD = 2
VOCABULARY = {"x": 18, "memory": 15}
PATHS = {"": {}, "-fused": {"fused": True}}  # the suffix of a test's name: constructor options
OFFERS = frozenset({Need.CONTRACT, Need.TORCH, Need.ANY_LENGTH, Need.UNORDERED, Need.WRITABLE, Need.DOUBT})


@dataclass(frozen=True)
class Shape:
    heads: int = 2
    head_width: int = 4
    hidden: int = 12
    depth: int = 2

    @property
    def width(self):
        return self.heads * self.head_width


def own_slots(module, prefix):
    return {f"{prefix}.{name}": Slot((parameter,)) for name, parameter in module.named_parameters()}


def attention_slots(attention):
    names = {"q": "q_in_proj", "k": "k_in_proj", "v": "v_in_proj", "out": "out_proj"}
    return {role: slot for name in names for role, slot in own_slots(getattr(attention, names[name]), name).items()}


def build(kind, shape=None, sizes=None, seed=0, *, package=impl, roles=attention_slots, device="cpu", **options):
    """A float64 subject in eval mode with random weights.

    `kind` may also be "translator", the second subject of kind "model".
    `package` may stand in for `impl`; `roles` then maps its attention. `options` go to the constructors.
    """
    shape, sizes = shape or Shape(), sizes or Sizes()
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        if kind == "positional":
            subject = _positional(package, shape)
        elif kind == "model":
            subject = _model(package, shape, sizes, options)
        elif kind == "translator":
            subject = _translator(package, shape, options)
        elif kind == "attention":
            subject = _attention(package, shape, roles, options)
        else:
            subject = _layered(kind, package, shape, roles, options)
    subject.module.to(device, torch.float64).eval()
    randomise(subject.module.parameters(), seed)
    return replace(subject, offers=subject.offers | OFFERS, dropout=DROPOUT, sizes=sizes, device=torch.device(device))


SUBJECTS = {
    kind + path: partial(build, kind, **options)
    for kind in (*BLOCKS, *POSITIONAL, *MODEL, "translator")
    for path, options in PATHS.items()
    if not (options and kind == "positional")
}


def _flip(tensor):
    """Between the cases' batch-first layout and the tutorial's sequence-first one."""
    return tensor.transpose(0, 1)


def _attention(package, shape, roles, options):
    module = package.MultiheadAttention(shape.width, shape.heads, DROPOUT, **options)

    def run(case, **more):
        # One tensor object in all three places is how self-attention is called, and a fused path may look for it.
        flipped = {id(tensor): _flip(tensor) for tensor in case.inputs.values()}
        inputs = [flipped[id(case.inputs[stream])] for stream in ("x", "memory", "value")]
        return module(*inputs, key_padding_mask=case.padding.get("memory"), attn_mask=case.pairs.get("cross"), **more)

    stage = Stage("attention", Attention("cross", shape.heads), ({"x": 1}, {"memory": 1}, {"value": 1}))
    return Subject(
        module,
        "attention",
        lambda case: _flip(run(case)),
        dict.fromkeys(["x", "memory", "value"], shape.width),
        Design((stage,), {"attention": 1}),
        {f"attention.{role}": slot for role, slot in roles(module).items()},
        padded=("memory",),
        paired=("cross",),
        offers=frozenset({Need.BARE}),
        attention_weights=lambda case: run(case, need_weights=True)[1],
    )


def _layered(kind, package, shape, roles, options):
    sides = ["encoder", "decoder"] if kind == "transformer" else [kind.removesuffix("_layer")]
    stream, site = ("memory", "source") if kind == "transformer" else ("x", "self")  # of the encoder
    modules, forms, slots = nn.ModuleDict(), {}, {}
    for side in sides:
        name = f"Transformer{side.title()}"
        module = getattr(package, f"{name}Layer")(shape.width, shape.heads, shape.hidden, DROPOUT, **options)
        layers = [module]
        if not kind.endswith("_layer"):
            module = getattr(package, name)(module, shape.depth, nn.LayerNorm(shape.width))
            layers = module.layers
            forms[f"{side}.final_norm"] = Norm()
            slots |= own_slots(module.norm, f"{side}.final_norm")
        modules[side] = module
        for number, layer in enumerate(layers):
            attentions = {"self": (layer.self_attn, site if side == "encoder" else "self")}
            if side == "decoder":
                attentions["cross"] = (layer.multihead_attn, "cross")
            prefix = f"{side}.{number}"
            for part, (attention, where) in attentions.items():
                forms[f"{prefix}.{part}"] = Attention(where, shape.heads)
                slots |= {f"{prefix}.{part}.{role}": slot for role, slot in roles(attention).items()}
            forms[f"{prefix}.ff"] = FeedForward()
            slots |= own_slots(layer.linear1, f"{prefix}.ff.in") | own_slots(layer.linear2, f"{prefix}.ff.out")
            for count, part in enumerate([*attentions, "ff"], 1):
                forms[f"{prefix}.{part}_norm"] = Norm()
                slots |= own_slots(getattr(layer, f"norm{count}"), f"{prefix}.{part}_norm")

    def call(case):
        inputs = {name: _flip(tensor) for name, tensor in case.inputs.items()}
        if "encoder" in modules:
            inputs[stream] = modules["encoder"](inputs[stream], case.pairs.get(site), case.padding.get(stream))
        if "decoder" in modules:
            masks = case.pairs.get("self"), case.pairs.get("cross"), case.padding.get("x"), case.padding.get("memory")
            inputs["x"] = modules["decoder"](inputs["x"], inputs["memory"], *masks)
        return _flip(inputs["x"])

    streams = ("x", "memory") if "decoder" in sides else ("x",)
    module = modules if kind == "transformer" else modules[sides[0]]
    subject = Subject(module, kind, call, dict.fromkeys(streams, shape.width), wire(forms), slots, padded=streams)
    return replace(subject, paired=tuple(subject.sites))


def _positional(package, shape):
    module = package.PositionalEncoding(shape.width, DROPOUT, max_len=128)
    return Subject(module, "positional", lambda case: module(case.x), {"x": shape.width}, table=Sinusoid())


def _model(package, shape, sizes, options):
    layers = shape.width, shape.heads, shape.depth, shape.depth, shape.hidden, DROPOUT
    module = package.Transformer(VOCABULARY["memory"], VOCABULARY["x"], sizes.length, *layers, **options)

    def call(case):
        padding = {"src_key_padding_mask": case.padding.get("memory"), "tgt_key_padding_mask": case.padding.get("x")}
        return module(case.inputs["memory"], case.x, **padding)

    return Subject(module, "model", call, VOCABULARY, padded=("x", "memory"), pad_id=PAD)


def _translator(package, shape, options):
    """It makes its own masks, from the padding ids of a case."""
    layers = shape.width, shape.heads, shape.depth, shape.hidden, DROPOUT
    module = package.Translator(VOCABULARY["memory"], VOCABULARY["x"], *layers, **{"fused": False} | options)
    return Subject(
        module,
        "model",
        lambda case: module(case.inputs["memory"], case.x),
        VOCABULARY,
        padded=("x", "memory"),
        sides=("right",),
        causal=True,
        offers=frozenset({Need.EACH_POSITION}),
        pad_id=PAD,
    )
