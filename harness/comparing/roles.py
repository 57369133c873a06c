"""Name each weight of a module by what it does, or failing that by what it is called."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor, nn

from ..calling.tokens import lookup
from ..core.weights import Slot
from ..parts.projection import as_projection
from ..tracing.borrow import Borrowed
from ..tracing.graph import Node, ancestors
from ..wiring.formula import slots_of
from ..wiring.reading import Reading

Slots = dict[str, Slot]
Address = tuple[str, int | None, int | None]  # a parameter's name, and a range of its rows


def weights_of(borrowed: Borrowed) -> dict[str, nn.Parameter]:
    """By name. A frozen table that peaks at 1 holds sines or a mask: that is code, to be compared and not replaced."""
    drawn = set(borrowed.drawn)
    learned = [p for p in borrowed.parameters if p.numel() and (p in drawn or not 0.999 < p.abs().max() <= 1)]
    return {borrowed.paths[id(parameter)]: parameter for parameter in learned}


def used_weights(borrowed: Borrowed, reading: Reading) -> set[Tensor]:
    return set(_parameters([reading.whole.output])) & set(weights_of(borrowed).values())


def by_name(borrowed: Borrowed) -> Slots:
    return {name: Slot((parameter,)) for name, parameter in weights_of(borrowed).items()}


def by_role(borrowed: Borrowed, reading: Reading) -> Slots | None:
    """In the order of the forward pass. None unless every weight that the output depends on has a role."""
    stages, used = reading.parts, used_weights(borrowed, reading)
    layers = slots_of(reading.wiring) if reading.wiring else {}
    if not (stages or reading.encodings) or any(not stage.form for stage in stages):
        return None
    found = {role: slot for role, slot in layers.items() if slot.writable}
    slots = dict(_fronts(reading, used)) | found | dict(_head(reading, used - held(found)))
    return slots if len(found) == len(layers) and held(slots) == used else None


def held(slots: Slots) -> set[Tensor]:
    return {parameter for slot in slots.values() for parameter in slot.parameters}


def addresses(slots: Slots, borrowed: Borrowed) -> dict[str, Address | None]:
    """None for a weight that is transposed or scattered."""
    return {
        key: (borrowed.paths[id(slot.parameters[0])], slot.index.start, slot.index.stop)
        if isinstance(slot.index, slice)
        else None
        for key, slot in slots.items()
    }


def at_addresses(wanted: Mapping[str, Address | None], borrowed: Borrowed) -> Slots:
    """Those of another module's weights that this one keeps under the same name."""
    own = weights_of(borrowed)
    return {key: Slot((own[at[0]],), slice(*at[1:])) for key, at in wanted.items() if at and at[0] in own}


def _parameters(nodes: Iterable[Node]) -> list[Tensor]:
    return [node.parameter for node in ancestors(nodes) if node.parameter is not None]


def _fronts(reading: Reading, used: set[Tensor]) -> Iterator[tuple[str, Slot]]:
    """Token embeddings, then learned positions and whatever else an input meets before the layers."""
    if not reading.parts:
        yield from _numbered("positions", [Slot((p,)) for p in _parameters([reading.whole.output]) if p in used])
    for stream, front in reading.fronts.items() if reading.ends else ():
        side = "source" if stream == "memory" else "target" if len(reading.fronts) > 1 else "input"
        node = lookup(reading.whole, stream) if stream in reading.convention.tokens else None
        words = [Slot((p,)) for p in _parameters([node] if node else []) if p in used]
        yield from _numbered(f"{side}.embedding", words)
        others = [p for p in _parameters([front.entry]) if p in used and all(p is not w.parameters[0] for w in words)]
        # By size, so that the order of the terms of a sum does not matter.
        yield from _numbered(f"{side}.front", [Slot((p,)) for p in sorted(others, key=Tensor.numel, reverse=True)])


def _head(reading: Reading, left: set[Tensor]) -> Iterator[tuple[str, Slot]]:
    """What is used after the last layer, which may be an embedding again."""
    if not (reading.ends and reading.parts):
        return
    whole, slots = reading.whole, list[Slot]()
    last = max((n.index for n in whole.nodes if n.streams and any(_is_layers(p, left) for p in n.parents)), default=0)
    for node in ancestors([whole.output]):
        if node.index > last and node.streams:
            projection = as_projection(node, whole.case.sizes)
            turned = (
                projection.slots("head").get("head.weight") if projection else None
            )  # as [out, in], however it is stored
            for parameter in _parameters(parent for parent in node.parents if parent.weighty):
                if parameter in left:
                    slots.append(turned if turned and parameter is turned.parameters[0] else Slot((parameter,)))
    yield from _numbered("head", slots)


def _is_layers(node: Node, left: set[Tensor]) -> bool:
    return node.weighty and not left.issuperset(_parameters([node]))


def _numbered(prefix: str, slots: list[Slot]) -> Iterator[tuple[str, Slot]]:
    counts: Counter[str] = Counter()
    for slot in slots:
        sort = "matrix" if sum(size > 1 for size in slot.shape) > 1 else "vector"
        yield f"{prefix}.{sort}.{counts[sort]}", slot
        counts[sort] += 1
