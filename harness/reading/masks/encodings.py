"""Try the encodings of a mask on one argument, until the attentions obey one."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ...calling.channel import ATTEND, BLOCKED, CODES, FULL, PADDING, PAIRS, Channel
from ...calling.convention import Convention
from ...core.case import SITES, Case, Sizes, blocked, draw_padding, draw_pairs
from ...tracing.borrow import Borrowed
from ...tracing.ops import REFUSALS
from ...tracing.trace import Trace, traced
from ..crashes import failure, is_deliberate
from ..parts.attention.read import site_of
from ..wiring.reading import Reading
from .listener import Answer, Reaction, answers

FOR_CROSS = re.compile(r"cross|memory|encoder|enc_|context|kv_", re.I)
ANY_SIDE = "inner", "right", "left"
HEARD = Reaction.OBEYS, Reaction.DROPS_CAUSAL, Reaction.DEVIATES, Reaction.INVERTS
# How good an account of an argument a probe is.
OBEYED, FAULTY, ON_QUERIES, IDLE, NOT_UNDERSTOOD = range(5)


@dataclass(frozen=True)
class Probe:
    """What came of one encoding of one mask."""

    channel: Channel
    answers: list[Answer]
    sizes: Sizes

    def having(self, *reactions: Reaction) -> list[Answer]:
        return [answer for answer in self.answers if answer.reaction in reactions]

    @property
    def is_bent_padding(self) -> bool:
        """[batch, key] fits no other meaning, so what runs in that shape and has an effect is a padding mask."""
        own = [each for each in self.answers if each.site == self.channel.site]
        return self.channel.axes == "b k" and any(each.leaks or each.reaction is Reaction.ON_QUERIES for each in own)

    @property
    def rank(self) -> int:
        obeying = self.having(Reaction.OBEYS, Reaction.DROPS_CAUSAL)
        reached = obeying + self.having(Reaction.DEVIATES, Reaction.ON_QUERIES)
        if self.having(Reaction.UNKNOWN) or not any(answer.site == self.channel.site for answer in reached):
            return NOT_UNDERSTOOD if self.having(Reaction.UNKNOWN, Reaction.INVERTS) or obeying else IDLE
        if not obeying:
            return FAULTY if self.having(Reaction.DEVIATES) else ON_QUERIES
        return FAULTY if self.having(Reaction.DEVIATES, Reaction.INVERTS) else OBEYED


@dataclass
class Prober:
    borrowed: Borrowed
    reading: Reading
    unheard: Trace | None = None  # one pass with a mask that had no effect
    refused: list[tuple[Convention, Case, BaseException]] = field(default_factory=list)  # by the latest argument

    @property
    def heads(self) -> dict[str, int]:
        """By site."""
        return {site_of(part): part.inside.hiding.resting.shape[1] for part in self.reading.attentions if part.inside}

    def probes(self, convention: Convention, name: str, sizes: Sizes, sides: Sequence[str] = ANY_SIDE) -> list[Probe]:
        """Encodings in turn, until one is obeyed."""
        probes: list[Probe] = []
        self.refused = []
        for channel in self._channels(convention, name):
            if channel.axes != "b k" and any(each.is_bent_padding for each in probes):
                break
            case, refused = self.masked(sizes, channel, sides), set()
            for code in CODES[:1] if channel.axes == "b" else CODES:
                if (is_bool := code in (BLOCKED, ATTEND)) in refused:
                    continue
                if not (probe := self.passing(convention, name, replace(channel, code=code), case)):
                    refused.add(is_bool)
                elif probe.rank == OBEYED and (channel.padding or all(each.rank >= IDLE for each in probes)):
                    return [probe]
                else:
                    probes.append(probe)
            # Enough: it does nothing whatever it holds, or it is a mask in a way that has been explained.
            idle = len(probes) > 2 and all(each.rank == IDLE for each in probes)
            if idle or any(each.rank <= FAULTY and each.channel.axes == channel.axes for each in probes):
                break
        return probes

    def with_pairs(self, convention: Convention, name: str, probe: Probe, is_causal: bool) -> Probe:
        """An argument that takes padding may take a query-by-key mask as well: by broadcasting, or by its rank."""
        own = probe.channel
        if {answer.site for answer in probe.having(*HEARD)} != {own.site}:
            return probe
        is_decoder = own.site == "self" and "cross" in self.heads and not (own.pairs or is_causal)
        broadcast = [each for each in FULL if each == own.axes.replace("1 k", "q k") != own.axes]
        for axes in broadcast or FULL[:2] * is_decoder:
            channel = replace(own, axes=axes, pairs=True)
            wider = self.passing(convention, name, channel, self.masked(convention.sizes, channel))
            if wider and wider.rank <= probe.rank:
                return wider
        return probe

    def refuses_all(self, convention: Convention) -> bool:
        """Whether it says itself that these masks exclude each other."""
        case = convention.with_every_mask(self.reading.body_case(convention.sizes))
        failed = failure(self.borrowed, self.reading.body(convention), case)
        return failed is not None and is_deliberate(failed[0])

    def telling_sizes(self, sizes: Sizes) -> Iterator[Sizes]:
        """Some misplaced masks run only when two sizes happen to be equal."""
        if "cross" in self.heads and sizes.length != sizes.memory_length:
            yield replace(sizes, memory_length=sizes.length)
        if (heads := next(iter(self.heads.values()))) not in (1, sizes.batch, sizes.length, sizes.memory_length):
            yield replace(sizes, batch=heads)

    def masked(self, sizes: Sizes, channel: Channel, sides: Sequence[str] = ANY_SIDE) -> Case:
        case, generator = self.reading.body_case(sizes), torch.Generator().manual_seed(0)
        keys, sides = SITES[channel.site][1], ("right",) if channel.axes == "b" else sides
        if channel.padding:
            case = case.with_masks({keys: draw_padding(sizes.batch, sizes.of(keys), sides, generator)})
        if channel.pairs:
            pairs = draw_pairs(blocked(case.bias(channel.site))[:, 0], generator)
            case = case.with_masks(case.padding, {channel.site: pairs})
        return case

    def passing(self, convention: Convention, name: str, channel: Channel, case: Case) -> Probe | None:
        """One argument carries the case's masks, and the others are neutral."""
        neutral = {other: replace(each, padding=False, pairs=False) for other, each in convention.channels.items()}
        return self.listen(convention.given({**neutral, name: channel}), case, channel.hidden(case), channel)

    def listen(self, convention: Convention, case: Case, hidden: Tensor, channel: Channel) -> Probe | None:
        try:
            trace = traced(self.borrowed, self.reading.body(convention), case)
        except REFUSALS as error:
            self.refused.append((convention, case, error))
            return None
        keyed = SITES[channel.site][1] if channel.padding else None
        found = answers(self.reading.attentions, trace, hidden if channel.pairs else hidden[:, :, :1], keyed)
        if found and not self.unheard and all(answer.reaction is Reaction.IGNORES for answer in found):
            self.unheard = trace
        return None if found is None else Probe(channel, found, case.sizes)

    def _channels(self, convention: Convention, name: str) -> list[Channel]:
        """Every site and shape, the likeliest for this name first."""
        like_torch = any("padding_mask" in other for other in convention.parameters)
        groups = PADDING + FULL + PAIRS if "pad" in name or convention.tokens else FULL + PADDING + PAIRS
        groups = PAIRS[:1] + groups if like_torch and "pad" not in name else groups
        likely = "cross" if FOR_CROSS.search(name) or "src" in name else "self"
        likely = "source" if re.search("src|source", name) and "source" in self.heads else likely
        sites = sorted(self.heads, key=lambda site: (site != likely, (site == "self") != (likely == "self")))
        return [
            Channel(site, axes, BLOCKED, self.heads[site], axes not in PAIRS, axes not in PADDING)
            for axes in dict.fromkeys(groups)
            for site in sites
        ]
