"""How a module was read: as facts by topic, and as the short phrases of a model card."""

import re
from collections.abc import Collection, Iterator, Mapping

from ..analysis import Analysis
from ..calling.hints import stated
from ..core.case import SITES
from ..reading.parts.attention.cut import AttentionCut
from ..reading.parts.attention.mask import is_causal
from ..reading.wiring.blocks import Walk
from ..reading.wiring.reading import Reading
from .subjects import Subjects

ROLES = {"x": "query", "memory": "key", "value": "value"}, {"x": "target", "memory": "source", "value": "source"}
STATES_REACH = re.compile(
    r"window|chunk_size|max_pos|max_seq|max_len$|context|n_ctx|block_size|n_positions", re.I
).search
ORDER = "heads", "q latent", "kv latent", "q norm", "k norm", "v norm", "positions", "causal", "window"


def phrases(analysis: Analysis, subjects: Subjects) -> list[str]:
    reading = analysis.reading
    if analysis.masks is None and not reading.parts:
        return []
    said = [*_call(reading), *model_card(reading).values(), *_masks(analysis, subjects), *_weights(analysis)]
    return list(dict.fromkeys(phrase for each in said for phrase in each.split("; ")))


def facts(analysis: Analysis) -> dict[str, list[str]]:
    """By aspect."""
    card = [phrase for each in model_card(analysis.reading).values() for phrase in each.split("; ")]
    said = [phrase for each in analysis.evidence for phrase in each.phrases]
    return {
        "Behaviour": [f"up to {analysis.longest:,} positions"],
        "Arithmetic": card if analysis.reading.attentions or analysis.reading.kind else [],
        "Loss": [phrase.removeprefix("loss: ") for phrase in said if phrase.startswith(("loss: ", "label "))],
    }


def design(analysis: Analysis) -> dict[str, str]:
    """What two modules must share to count as written to the same assignment. Sizes are left out."""
    reading, facts = analysis.reading, {"layout": analysis.reading.convention.layout}
    facts |= {topic: said for topic, said in model_card(reading).items() if topic not in ("eps", "head")}
    for channel in reading.convention.channels.values():
        facts |= {f"{SITES[channel.site][1]} padding mask".removeprefix("x "): str(channel)} if channel.padding else {}
        facts |= {f"{channel.site}-attention mask": str(channel)} if channel.pairs else {}
    facts |= {"pad id": "masked by the model"} if reading.convention.pad_ids else {}
    sites = [site for part in reading.attentions if isinstance(part.cut, AttentionCut) for site in part.cut.sites]
    by_torch = any(site.score.within == "multi_head_attention_forward" for site in sites)
    return facts | ({"computed by": "torch.nn.MultiheadAttention"} if by_torch else {})


def model_card(reading: Reading) -> dict[str, str]:
    """By topic. Several phrases on one topic are joined by semicolons."""
    card: dict[str, str] = {}
    for side, walk in reading.wiring.walks.items() if reading.wiring else ():
        for topic, phrase in _stack(reading, side, walk):
            card[topic] = "; ".join(dict.fromkeys([*filter(None, [card.get(topic)]), phrase]))
    topics = dict.fromkeys(topic for part in reading.parts for topic in part.found.facts if topic != "norm")
    for topic in sorted(topics, key=lambda topic: ORDER.index(topic) if topic in ORDER else len(ORDER)):
        card[topic] = _by_layer(reading, topic)
    for encoding in reading.encodings.values():
        positions = encoding.positions
        if positions.fit:
            card["table"] = "sinusoidal positions" + f" from {positions.fit.base.first}" * bool(
                positions.fit.base.first
            )
        card |= {"table": "learned positions"} if positions.learned else {}
        if positions.returns_table:
            card["words"] = "returns the table"
        elif abs(positions.scale - 1) > 1e-3:
            card["words"] = f"words scaled by {positions.scale:.4g}"
    return (
        card
        | dict(reading.head.facts)
        | ({"head": "the head is checked by its behaviour only"} if reading.ends else {})
    )


def not_exercised(analysis: Analysis, said: tuple[str, ...], passed: Collection[str]) -> Iterator[str]:
    """What a pass does not cover. `said` adds what later phases could not try, and `passed` their arguments."""
    used = {name for each in analysis.evidence for name in each.exercised} | {*passed}
    convention = analysis.reading.convention
    defaults = [name for name, each in convention.parameters.items() if each.kind is not each.POSITIONAL_ONLY]
    idle = [
        name
        for name in defaults
        if name not in convention.arguments or name in (analysis.masks.idle if analysis.masks else ())
    ]
    if names := [name for name in idle if name not in used]:
        yield ", ".join(names)
    stated_reach = {name: value for name, value in stated(analysis.borrowed.module) if STATES_REACH(name)}
    yield from (f"{name} = {value:,}" for name, value in stated_reach.items() if value > max(analysis.longest, 32))
    yield from dict.fromkeys([*(what for each in analysis.evidence for what in each.not_exercised), *said])


def _call(reading: Reading) -> Iterator[str]:
    convention = reading.convention
    yield convention.layout
    if len(convention.widths) > 1 and list(convention.streams) != list(ROLES[0].values()):
        roles = ROLES[reading.kind != "attention"]
        yield ", ".join(f"{roles[stream]} = {name}" for name, stream in convention.streams.items())
    yield from ["token ids in"] * bool(convention.tokens and reading.kind != "positional")
    yield from (f"inputs of shape [batch, {', '.join(map(str, shape))}]" for shape in convention.shapes.values())
    if reading.ends or not convention.tokens or reading.encodings:
        yield f"width {next(iter(reading.encodings.values())).width if reading.encodings else reading.widths['x']}"
    yield from ["at the example's sizes only"] * convention.is_size_bound


def _stack(reading: Reading, side: str, walk: Walk) -> Iterator[tuple[str, str]]:
    layers = reading.layers_of(walk)
    decoder_only = side == "encoder" and reading.convention.tokens and all(map(is_causal, reading.attentions))
    if layers:
        yield "layers", f"{layers} {f'{side} ' * (not decoder_only)}layer{'s' * (layers > 1)}"
    own, on_output = any(walk.own_norm.values()), any(each in walk.graph.output_norms for each in walk.sublayers)
    place = "sandwich" if own and on_output else "on the output" if on_output else "pre" if walk.norm_first else "post"
    names = [part.found.facts["norm"] for part in reading.parts if "norm" in part.found.facts]
    if names:
        yield "norm", f"{place}-norm" if names[0] == "LayerNorm" and not on_output else f"{names[0]}, {place}"
    gains = {part.found.conventions.get("gain", "none") for part in walk.norms}
    yield from (("gain", "norms without gain" if each == "none" else f"gains of {each}") for each in gains - {"g"})
    yield from (
        ("residual", f"residual sums of {kept:.4g} x + {own:.4g} f(x)") for kept, own in sorted(walk.multipliers)
    )


def _by_layer(reading: Reading, topic: str) -> str:
    """Each phrase once, with the layers that it holds in if that is not all."""
    parts = [part for part in reading.parts for _ in range(reading.count(part))]
    sorts = {part.sort for part in parts if topic in part.found.facts}
    said = [part.found.facts.get(topic) for part in parts if part.sort in sorts]
    phrases = []
    for phrase in filter(None, dict.fromkeys(said)):
        count = said.count(phrase)
        everywhere = count == len(said) or topic in ("eps", "heads", "causal", "activation")
        phrases.append(phrase if everywhere else f"{phrase} in {count} of {len(said)} layers")
    return "; ".join(phrases)


def _masks(analysis: Analysis, subjects: Subjects) -> Iterator[str]:
    masks, convention = analysis.masks, analysis.reading.convention
    if masks is None or not (masks.heard or masks.padded or masks.paired):
        yield from ["masks not probed"] * bool(analysis.reading.attentions)
        return
    yield from _grouped({name: str(each) for name, each in convention.channels.items() if name not in masks.idle}, ": ")
    if convention.pad_ids:
        yield f"pad id {' and '.join(map(str, dict.fromkeys(convention.pad_ids.values())))}, masked by the model"
    elif (model := subjects.model) and model.padded:
        yield "pad id 0 assumed" if model.pad_id is None else f"pad id {model.pad_id}, as stated"


def _weights(analysis: Analysis) -> Iterator[str]:
    """Of the first attention, by the names of its parameters."""
    part, roles = next((part for part in analysis.reading.attentions if part.form), None), {}
    for role in ("q", "k", "v", "out"):
        if part and (slot := part.slots.get(f"{role}.weight")):
            unnamed = "a new weight on every call" if slot.writable else "a computed weight"
            path = analysis.borrowed.paths.get(id(slot.parameters[0]), unnamed)
            roles[role] = path.removeprefix(f"{part.path}.").removesuffix(".weight") + " etc." * (
                len(slot.parameters) > 1
            )
    yield from [", ".join(_grouped(roles, " = "))] * bool(roles)


def _grouped(meanings: Mapping[str, str], link: str) -> Iterator[str]:
    for meaning in dict.fromkeys(meanings.values()):
        yield ", ".join(name for name, each in meanings.items() if each == meaning) + link + meaning
