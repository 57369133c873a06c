"""torch.nn as the reference: its own classes, pinned to one code path, holding a subject's weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .case import Case, additive
from .design import Design, Stage, within
from .formula import Attention, FeedForward, Norm, Weights
from .subject import Subject
from .weights import Slot


@contextmanager
def reference_path() -> Iterator[None]:
    """torch's fused kernels disagree with its plain path on some masks, and both switches are needed to avoid them."""
    fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH), torch.autocast("cpu", enabled=False):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)


def twin(subject: Subject, share: bool = False) -> Subject:
    """The torch.nn module of the subject's design, with copies of its weights or, to save memory, a `share` in them."""
    design, weights = subject.design, subject.weights()
    assert design
    like = next(iter(weights.values()))
    parts, slots = {}, {}
    with torch.random.fork_rng([]):
        for stage in design.stages:
            own = within(weights, stage.name)
            part = parts[stage.name] = _part(stage, own, subject).to(like.device, like.dtype)
            for role, slot in _slots(part).items():
                if role not in own:  # what the subject lacks is neutral here
                    slot.write(like.new_full(slot.shape, float(role == "weight")))
                    continue
                slots[f"{stage.name}.{role}"] = slot
                if share and slot.shape == slot.parameters[0].shape:
                    slot.parameters[0].data = own[role]
                else:
                    slot.write(own[role])
        core = _assemble(design, parts, subject)
    module = nn.ModuleList([core, *parts.values()]).eval()

    def call(case: Case) -> Tensor:
        with reference_path():
            return _run(design, core, parts, case)

    def attention_weights(case: Case) -> Tensor:
        inputs = [case.inputs[next(iter(mix))] for mix in design.stages[0].inputs]
        with reference_path():
            masks = _masks(case, design.attentions[0])
            result: Tensor = core(*inputs, attn_mask=masks[0], key_padding_mask=masks[1], average_attn_weights=False)[1]
        return result

    return replace(subject, module=module, call=call, slots=slots, attention_weights=attention_weights)


def _part(stage: Stage, weights: Weights, subject: Subject) -> nn.Module:
    form = stage.form
    if isinstance(form, Norm):
        return nn.LayerNorm(weights["weight"].shape if "weight" in weights else subject.widths["x"], form.eps)
    if isinstance(form, FeedForward):
        hidden, width = weights["in.weight"].shape
        return nn.ModuleDict({"in": nn.Linear(width, hidden), "out": nn.Linear(hidden, width)})
    assert isinstance(form, Attention)
    width, kdim, vdim = (weights[f"{name}.weight"].shape[1] for name in "qkv")
    return nn.MultiheadAttention(
        width,
        form.heads,
        subject.dropout,
        add_bias_kv="k.extra" in weights,
        add_zero_attn=form.zero_key,
        kdim=kdim,
        vdim=vdim,
        batch_first=True,
    )


def _slots(part: nn.Module) -> dict[str, Slot]:
    if not isinstance(part, nn.MultiheadAttention):
        return {name: Slot((parameter,)) for name, parameter in part.named_parameters()}
    slots = {"out.weight": Slot((part.out_proj.weight,)), "out.bias": Slot((part.out_proj.bias,))}
    for block, name in enumerate("qkv"):
        rows = block * part.embed_dim, (block + 1) * part.embed_dim
        own = getattr(part, f"{name}_proj_weight")
        slots[f"{name}.weight"] = Slot.rows(part.in_proj_weight, *rows) if own is None else Slot((own,))
        slots[f"{name}.bias"] = Slot.rows(part.in_proj_bias, *rows)
        if (extra := getattr(part, f"bias_{name}", None)) is not None:
            slots[f"{name}.extra"] = Slot((extra,), torch.arange(part.embed_dim))
    return slots


def _layer(name: str, design: Design, parts: dict[str, nn.Module], dropout: float) -> nn.Module:
    """torch's layer around the parts, which may each have their own eps, head count and widths."""
    form, linears = design.forms[f"{name}.ff"], parts[f"{name}.ff"]
    assert isinstance(form, FeedForward) and isinstance(linears, nn.ModuleDict)
    decoder = f"{name}.cross" in parts
    build = nn.TransformerDecoderLayer if decoder else nn.TransformerEncoderLayer
    layer = build(1, 1, 1, dropout, form.activation, batch_first=True, norm_first=design.norm_first(name))
    layer.add_module("self_attn", parts[f"{name}.self"])
    if decoder:
        layer.add_module("multihead_attn", parts[f"{name}.cross"])
    layer.add_module("linear1", linears["in"])
    layer.add_module("linear2", linears["out"])
    for number, sublayer in enumerate(["self", "cross", "ff"] if decoder else ["self", "ff"], 1):
        layer.add_module(f"norm{number}", parts[f"{name}.{sublayer}_norm"])
    return layer


def _assemble(design: Design, parts: dict[str, nn.Module], subject: Subject) -> nn.Module:
    if subject.kind == "attention":
        return parts["attention"]
    stacks: dict[str, nn.Module] = {}
    for side in ("encoder", "decoder"):
        layers = [_layer(name, design, parts, subject.dropout) for name in design.layers(side)]
        if subject.kind == f"{side}_layer":
            return layers[0]
        if layers:
            template, norm = layers[0], parts.get(f"{side}.final_norm")
            if isinstance(template, nn.TransformerEncoderLayer):
                stacks[side] = nn.TransformerEncoder(template, 0, norm, enable_nested_tensor=False)
            elif isinstance(template, nn.TransformerDecoderLayer):
                stacks[side] = nn.TransformerDecoder(template, 0, norm)
            stacks[side].add_module("layers", nn.ModuleList(layers))
    if subject.kind != "transformer":
        return stacks[subject.kind]
    # The stacks go in afterwards, because the constructor draws every matrix anew.
    whole = nn.Transformer(
        subject.widths["x"], custom_encoder=nn.Identity(), custom_decoder=nn.Identity(), batch_first=True
    )
    for side, stack in stacks.items():
        whole.add_module(side, stack)
    return whole


def _masks(case: Case, form: Attention) -> tuple[Tensor, Tensor | None]:
    """torch's attn_mask and key_padding_mask, in the model's dtype: a float32 mask misleads a float64 model."""
    pairs = form.mask(case.with_masks(pairs=case.pairs).bias(form.site))[0, 0]
    padding = case.padding.get("x" if form.site == "self" else "memory")
    return pairs, None if padding is None else additive(padding, pairs.dtype)


def _run(design: Design, core: nn.Module, parts: dict[str, nn.Module], case: Case) -> Tensor:
    masks = {form.site: _masks(case, form) for form in design.attentions}
    if isinstance(core, nn.MultiheadAttention):
        ((pairs, padding),) = masks.values()

        def apply(stage: Stage, inputs: list[Tensor]) -> Tensor:
            if stage.name == "attention":
                return torch.as_tensor(core(*inputs, padding, need_weights=False, attn_mask=pairs)[0])
            return torch.as_tensor(parts[stage.name](*inputs))

        return design.walk(case, apply)

    def entering(side: str, stream: str) -> Tensor:
        return torch.as_tensor(parts.get(f"{side}.input_norm", nn.Identity())(case.inputs[stream]))

    if "cross" not in masks:
        return torch.as_tensor(core(entering("encoder", "x"), *masks["self"], is_causal=False))
    x, memory = entering("decoder", "x"), entering("encoder", "memory")
    arguments = {"tgt": x, "tgt_is_causal": False}
    for prefix, site in (("tgt", "self"), ("memory", "cross"), ("src", "source")):
        if site in masks:
            arguments[f"{prefix}_mask"], arguments[f"{prefix}_key_padding_mask"] = masks[site]
    arguments |= {"src": memory, "src_is_causal": False} if "source" in masks else {"memory": memory}
    return torch.as_tensor(core(**arguments))
