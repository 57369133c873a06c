"""Find the masks of a module whose attention could not be read, from its outputs alone.

An argument is a mask if, given it, the output no longer depends on what stands at a hidden position.
"""

import itertools
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..core.case import SITES, Case, Sizes
from ..core.compare import EXACT, difference
from ..tracing.borrow import Borrowed
from ..tracing.ops import REFUSALS, Widen
from .channel import CODES, FULL, PADDING, PAIRS, Channel
from .convention import NONE, Convention
from .names import is_no_mask


def free_arguments(convention: Convention) -> list[str]:
    """Those that could be masks and carry none."""
    free = []
    for name, parameter in convention.parameters.items():
        source = convention.arguments.get(name, NONE if parameter.default is None else None)
        if source is NONE or (isinstance(source, Channel) and not (source.padding or source.pairs)):
            free.append(name)
    return [name for name in free if not is_no_mask(name)]


@dataclass
class Blind:
    borrowed: Borrowed
    heads: int | None

    def read(self, convention: Convention) -> Convention:
        for name in free_arguments(convention):
            channel = self._channel(convention, name)
            if channel and (
                not convention.covers(channel) or (channel.pairs and self._takes_all(convention.given({name: channel})))
            ):
                convention = convention.given({name: channel})
        return convention

    def _takes_all(self, convention: Convention) -> bool:
        """Some modules take one mask in two spellings, and refuse both at once."""
        self.borrowed.reset()
        try:
            with Widen(), torch.no_grad():
                convention(convention.with_every_mask(convention.case()))
        except REFUSALS:
            return False
        return True

    def _channel(self, convention: Convention, name: str) -> Channel | None:
        # The other masks stay neutral, or they would take the credit.
        neutral = {other: replace(each, padding=False, pairs=False) for other, each in convention.channels.items()}
        base = convention.given(neutral)
        sites = ("self", "cross") if "memory" in convention.widths else ("self",)
        shapes = [axes for axes in PADDING + FULL + PAIRS if self.heads or "h" not in axes]
        for site, axes, code in itertools.product(sites, shapes, CODES):
            channel = Channel(site, axes, code, self.heads or 1, padding=axes not in PAIRS, pairs=axes in PAIRS)
            if self._hides(base, name, channel):
                # An argument that takes padding by broadcasting may take a whole query-by-key mask as well.
                wider = replace(channel, axes=axes.replace("1 k", "q k"), padding=False, pairs=True)
                both = channel.padding and wider.axes in FULL and self._hides(base, name, wider)
                return replace(wider, padding=True) if both else channel
        return None

    def _hides(self, base: Convention, name: str, channel: Channel) -> bool:
        """Whether hidden keys move the output under a neutral mask, and not under a real one."""
        convention, keys = base.given({name: channel}), SITES[channel.site][1]
        case = convention.case()
        mask, where, exempt = _trial(channel, case.sizes)
        masked = case.with_masks({keys: mask}) if channel.padding else case.with_masks(pairs={channel.site: mask})
        if self._moves(convention, masked, keys, where, exempt) is not False:
            return False
        return bool(self._moves(convention, masked.map_masks(torch.zeros_like), keys, where, exempt))

    def _moves(self, convention: Convention, case: Case, stream: str, where: Tensor, exempt: Tensor) -> bool | None:
        """Whether other inputs at some positions move the output, `exempt` positions aside. None if the call fails."""
        other = convention.case(1).inputs
        names = [name for name in case.inputs if (name == "x") == (stream == "x")]  # values go with their keys
        changed = {name: torch.where(_along(where, other[name]), other[name], case.inputs[name]) for name in names}
        outputs = []
        for each in case, case.with_inputs(**changed):
            self.borrowed.reset()
            torch.default_generator.manual_seed(0)
            try:
                with Widen(), torch.no_grad():
                    output = convention(each)
            except REFUSALS:
                return None
            fits = all(size in (1, own) for size, own in zip(exempt.shape, output.shape, strict=False))
            outputs.append(output.masked_fill(_along(exempt, output), 0) if fits and output.ndim > 1 else output)
        return difference(outputs[0], outputs[1]) > EXACT


def _along(positions: Tensor, like: Tensor) -> Tensor:
    return positions.view(*positions.shape, *[1] * (like.ndim - 2))


def _trial(channel: Channel, sizes: Sizes) -> tuple[Tensor, Tensor, Tensor]:
    """A mask, the keys that it hides, and the queries that may see them all the same."""
    keys, queries = torch.arange(sizes.of(SITES[channel.site][1])), torch.arange(sizes.length)
    if channel.pairs:
        return (keys == 1) & (queries != 1)[:, None], (keys == 1)[None], (queries == 1)[None]
    step = 1 + torch.arange(sizes.batch)[:, None] % 2  # rows differ, so that a misplaced batch axis shows
    mask = keys >= len(keys) - step if channel.axes == "b" else keys == step
    return mask, mask, mask if channel.site == "self" else torch.zeros(1, 1, dtype=torch.bool)
