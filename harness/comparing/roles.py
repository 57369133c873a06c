"""Name each weight of a module by what it does, or failing that by what it is called.

Roles are spelt as baselines store them: `encoder.0.self.q.weight`, `input.embedding.matrix.0`, `head.vector.0`.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor, nn

from ..calling.tokens import lookup
from ..core.weights import Slot
from ..reading.parts.projection import as_projection
from ..reading.wiring.formula import slots_of
from ..reading.wiring.reading import Reading
from ..tracing.borrow import Borrowed
from ..tracing.graph import Node, ancestors
from ..tracing.ops import JOINS

Slots = dict[str, Slot]
Named = Mapping[str, Tensor]
Address = tuple[str, int | None, int | None]  # a parameter's name, and a range of its rows


def weights_of(borrowed: Borrowed) -> Named:
    """A frozen table that peaks at 1 holds sines or a mask: that is code, to be compared and not replaced."""
    drawn = set(borrowed.drawn)
    learned = [p for p in borrowed.parameters if p.numel() and (p in drawn or not 0.999 < p.abs().max() <= 1)]
    return {borrowed.paths[id(parameter)]: parameter for parameter in learned}


def used_weights(reading: Reading, weights: Named) -> set[Tensor]:
    """An expert that no token chose is used too."""
    in_parts = held(slots_of(reading.wiring)) if reading.wiring else set()
    return {*_parameters([reading.whole.output]), *in_parts} & {*weights.values()}


def by_name(weights: Named) -> Slots:
    return {name: Slot((parameter,)) for name, parameter in weights.items()}


def by_role(reading: Reading, weights: Named) -> Slots | None:
    """In the order of the forward pass. None unless every weight that the output depends on has a role."""
    if not (reading.parts or reading.encodings):
        return None
    used, own = used_weights(reading, weights), {*weights.values()}
    layers = slots_of(reading.wiring) if reading.wiring else {}
    layers = {role: slot for role, slot in layers.items() if own.issuperset(slot.parameters)}
    fronts = dict(_fronts(reading, used))
    slots = fronts | layers | dict(_head(reading, used - held(layers), held(fronts)))
    return slots if held(slots) == used else None


def in_buffers(reading: Reading, module: nn.Module) -> dict[str, tuple[str, Tensor]]:
    """By role, with its name: a router's bias on the choice is learnt without gradients, and often kept as a buffer."""
    biases = {part: part.slots["router.selection"] for part in reading.parts if "router.selection" in part.slots}
    return {
        f"{reading.wiring.roles[part]}.router.selection": (name, buffer)
        for part, bias in biases.items()
        for name, buffer in module.named_buffers()
        if reading.wiring and name.startswith(part.path and f"{part.path}.") and buffer.equal(bias.read())
    }


def is_head(role: str) -> bool:
    return role.startswith("head.")


def is_words(role: str) -> bool:
    return ".embedding.matrix." in role


def is_table(role: str) -> bool:
    """Whether its rows stand for words or for positions."""
    return is_words(role) or ".front.matrix." in role


def embedding_of(stream: str, streams: int) -> str:
    return f"{_side(stream, streams)}.embedding.matrix.0"


def held(slots: Slots) -> set[Tensor]:
    return {parameter for slot in slots.values() for parameter in slot.parameters}


def address(slot: Slot, name: str) -> Address | None:
    """None for a weight that is transposed, scattered or stored with an offset."""
    if isinstance(slot.index, slice) and not slot.offset:
        return name, slot.index.start, slot.index.stop
    return None


def at_addresses(wanted: Mapping[str, Address | None], weights: Named) -> Slots:
    """Those of another module's weights that this one keeps under the same name."""
    return {key: Slot((weights[at[0]],), slice(*at[1:])) for key, at in wanted.items() if at and at[0] in weights}


def _parameters(nodes: Iterable[Node]) -> list[Tensor]:
    return [node.parameter for node in ancestors(nodes) if node.parameter is not None]


def _side(stream: str, streams: int) -> str:
    return "source" if stream == "memory" else "target" if streams > 1 else "input"


def _fronts(reading: Reading, used: set[Tensor]) -> Iterator[tuple[str, Slot]]:
    """Token embeddings, then learned positions and whatever else an input meets before the layers."""
    if not reading.parts:
        yield from _numbered("positions", [Slot((p,)) for p in _parameters([reading.whole.output]) if p in used])
    for stream, front in reading.fronts.items() if reading.ends else ():
        side = _side(stream, len(reading.fronts))
        node = lookup(reading.whole, stream) if stream in reading.convention.tokens else None
        words = [p for p in _parameters([node] if node else []) if p in used]
        yield from _numbered(f"{side}.embedding", [Slot((p,)) for p in words])
        others = [p for p in _parameters([front.entry]) if p in used - {*words}]
        # By size, so that the order of the terms of a sum does not matter.
        yield from _numbered(f"{side}.front", [Slot((p,)) for p in sorted(others, key=Tensor.numel, reverse=True)])


def with_tokens_elsewhere(slots: Slots, reading: Reading) -> Iterator[Slots]:
    """A class token may be made before the patches or after them, so it may take the number of any vector like it."""
    joined = [each for node in reading.whole.nodes if node.op in JOINS for each in node.parents if each.weighty]
    tokens = {*_parameters(joined)}
    for token in (key for key, slot in slots.items() if ".front." in key and slot.parameters[0] in tokens):
        size = slots[token].shape.numel()
        like = [key for key, slot in slots.items() if key[:-1] == token[:-1] and slot.shape.numel() == size]
        others = [slots[key] for key in like if key != token]
        for place in (place for place, key in enumerate(like) if key != token):
            yield slots | dict(zip(like, [*others[:place], slots[token], *others[place:]], strict=True))


def _head(reading: Reading, left: set[Tensor], tables: set[Tensor]) -> Iterator[tuple[str, Slot]]:
    """What is used after the last layer, which may be one of the `tables` again."""
    if not (reading.ends and reading.parts):
        return
    whole, slots = reading.whole, list[Slot]()
    last = max((n.index for n in whole.nodes if n.streams and any(_is_layers(p, left) for p in n.parents)), default=0)
    for node in (node for node in ancestors([whole.output]) if node.index > last and node.streams):
        for parameter in _parameters(parent for parent in node.parents if parent.weighty):
            if parameter in left:
                slots.append(Slot((parameter,)) if parameter in tables else _out_by_in(parameter, node, reading))
    yield from _numbered("head", slots)


def _out_by_in(parameter: Tensor, node: Node, reading: Reading) -> Slot:
    projection = as_projection(node, reading.whole.case.sizes) if parameter.ndim > 1 else None
    turned = projection.slots("head").get("head.weight") if projection else None
    return turned if turned and parameter is turned.parameters[0] else Slot((parameter,))


def _is_layers(node: Node, left: set[Tensor]) -> bool:
    return node.weighty and not left.issuperset(_parameters([node]))


def _numbered(prefix: str, slots: list[Slot]) -> Iterator[tuple[str, Slot]]:
    counts: Counter[str] = Counter()
    for slot in slots:
        sort = "matrix" if sum(size > 1 for size in slot.shape) > 1 else "vector"
        yield f"{prefix}.{sort}.{counts[sort]}", slot
        counts[sort] += 1
