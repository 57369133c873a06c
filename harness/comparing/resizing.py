"""Compare two modules on what they have in common: the words that both know, the shorter context, the same ends."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from ..core.weights import Slot
from . import roles
from .matching import name_in, shape_of, value_of
from .result import Difference, Row
from .side import Side
from .snapshot import Snapshot

RESIZED = "Resized"
ROUND_NUMBERS = 8, 16, 32, 64, 128, 256, 512, 1024  # to whose multiples a vocabulary is padded


@dataclass(frozen=True)
class Common:
    rows: Mapping[str, int] = field(default_factory=dict)  # by role, of the tables that differ in length
    headless: bool = False  # whether only one of them has a head
    notes: tuple[Row, ...] = ()
    cut: tuple[Difference, ...] = ()  # words that the port lacks, and whose rows the original has filled
    late_norm: bool = False  # whether one norms the last layer's result before it pools, and the other after

    def of(self, slots: roles.Slots) -> roles.Slots:
        slots = _norm_in_the_head(slots) if self.late_norm else slots
        kept = {key: slot for key, slot in slots.items() if not (self.headless and roles.is_head(key))}
        return kept | {key: _first_rows(kept[key], rows) for key, rows in self.rows.items() if key in kept}

    def words(self, side: Side) -> dict[str, int]:
        """The widths of the inputs, which for token ids is their number."""
        widths = side.convention.widths
        return {s: self.rows.get(roles.embedding_of(s, len(widths)), width) for s, width in widths.items()}


def common(snapshot: Snapshot, side: Side) -> Common:
    """`snapshot` holds all of the original's weights."""
    theirs, ours = snapshot.weights, side.roles
    if ours is None or not (snapshot.facts.by_role and snapshot.facts.is_read and side.is_read):
        return Common()
    moved = [{*_norm_in_the_head(each)} for each in (theirs, ours)]
    late_norm = theirs.keys() != ours.keys() and moved[0] == moved[1]
    shapes = {key: (shape_of(theirs[key]), shape_of(ours[key])) for key in theirs if key in ours}
    lengths = {key: (old[0], new[0]) for key, (old, new) in shapes.items() if old != new and old[1:] == new[1:]}
    tables = {key: pair for key, pair in lengths.items() if roles.is_table(key) and _is_padding(key, *pair)}
    tables |= {key: pair for key, pair in lengths.items() if roles.is_head(key) and pair in tables.values()}
    headless = any(map(roles.is_head, theirs)) != any(map(roles.is_head, ours)) and side.has_ends
    notes = dict.fromkeys(_said(name_in(snapshot, key), side.names(ours[key])[0], *tables[key]) for key in tables)
    words = [key for key in tables if roles.is_words(key) or roles.is_head(key)]
    cut = [each for key in words for each in _cut(snapshot, key, *tables[key])]
    return Common({key: min(pair) for key, pair in tables.items()}, headless, tuple(notes), tuple(cut[:1]), late_norm)


def _norm_in_the_head(slots: roles.Slots) -> roles.Slots:
    vectors = [key for start in ("encoder.final_norm.", "head.vector.") for key in slots if key.startswith(start)]
    return {f"head.vector.{vectors.index(key)}" if key in vectors else key: slot for key, slot in slots.items()}


def _is_padding(key: str, theirs: int, ours: int) -> bool:
    """A port may drop the rows that only rounded the vocabulary up."""
    padded = [ours + -ours % number for number in ROUND_NUMBERS if number < ours]
    return ours > theirs or not roles.is_words(key) or theirs in padded


def _cut(snapshot: Snapshot, key: str, theirs: int, ours: int) -> Iterator[Difference]:
    """Rows that are all alike stand for no words. Of any others, nobody can tell that they are unused."""
    rows = value_of(snapshot.weights[key]).squeeze()[ours:]
    if rows.any() and (len(rows) == 1 or (rows != rows[0]).any()):
        said = f"It has {ours:,} words, and the last {len(rows):,} rows of `{name_in(snapshot, key)}` may be in use."
        yield Difference("missing words", f"{said} Give it {theirs:,}, or zero those rows if they are padding.")


def _said(their_name: str, our_name: str, theirs: int, ours: int) -> Row:
    if ours < theirs:
        return RESIZED, f"`{our_name}` has only the first {ours:,} of the {theirs:,} rows of `{their_name}`."
    return RESIZED, f"`{our_name}` has {ours - theirs:,} more rows than the {theirs:,} of `{their_name}`."


def _first_rows(slot: Slot, count: int) -> Slot:
    if isinstance(slot.index, slice) and slot.shape[0] > 1:
        return replace(slot, index=slice(0, count))
    return slot.arranged(lambda index: index.squeeze()[:count])
