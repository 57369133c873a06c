"""Find what each remaining argument means as a mask, which id is padding, and whether every attention is told."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ...calling.blind import Blind, free_arguments
from ...calling.channel import BLOCKED, FULL, Channel
from ...calling.convention import NONE, Convention
from ...calling.names import IS_PADDING_MASK, is_no_mask
from ...core.case import SIDES, SITES
from ...core.causes import Cause, Finding
from ...laws.behaviour import fill_thrown_away
from ...tracing.borrow import Borrowed
from ..crashes import refuses_every_mask
from ..parts.attention.mask import INVERTED, is_causal
from ..parts.attention.read import site_of
from ..parts.part import Deviation
from ..wiring.reading import Reading
from . import causes
from .encodings import ANY_SIDE, FOR_CROSS, HEARD, IDLE, NOT_UNDERSTOOD, OBEYED, Probe, Prober
from .listener import Answer, Reaction

MASK_NAME = re.compile(r"mask(?!ed)|valid_len", re.I)
MAY_MASK = re.compile(r"mask|pad|len|valid", re.I)
NO_TENSOR = re.compile(r"^(?!.*Tensor).*\b(str|bool|int|float|dict|Dict|Cache)\b")
WORDS = {"self": "self-attention", "cross": "cross-attention", "source": "the encoder"}


@dataclass(frozen=True)
class Masks:
    convention: Convention  # with its channels and pad ids
    padded: frozenset[str]  # the sites that can be told of padding
    paired: frozenset[str]
    sides: tuple[str, ...]  # where padding may stand
    idle: tuple[str, ...]  # arguments that were not exercised
    heard: bool  # whether the attentions themselves were listened to, and not only the output
    unread: bool = False  # whether one of the idle arguments may be a mask after all
    findings: tuple[Finding, ...] = ()
    declared: Mapping[str, Channel] = field(default_factory=dict)  # arguments that are named as masks, and fail as such


def read_masks(borrowed: Borrowed, reading: Reading, stated_pad_ids: list[int], heads: int | None) -> Masks:
    attentions = reading.attentions
    if not (attentions and all(part.inside and part.form for part in attentions)) or INVERTED in reading.faults:
        return _from_outputs(borrowed, reading, heads)
    search = _Search(Prober(borrowed, reading), reading.convention)
    search.read_arguments()
    search.read_pad_ids(stated_pad_ids)
    takes_masks = any("mask" in name for name in search.idle)
    search.judge_padding(bool(reading.convention.tokens and stated_pad_ids) and not takes_masks)
    findings = (*search.findings, *fill_thrown_away(search.prober.unheard or reading.whole))
    by_lengths = any(each.axes == "b" for each in search.convention.channels.values())
    sides = ("right",) if by_lengths else search.sides
    padded, paired = frozenset(search.padded), frozenset(search.paired)
    idle = (*search.idle, *search.left_out)
    return Masks(search.convention, padded, paired, sides, idle, True, search.unread, findings, search.declared)


def _from_outputs(borrowed: Borrowed, reading: Reading, heads: int | None) -> Masks:
    convention = reading.convention if reading.faults else Blind(borrowed, heads).read(reading.convention)
    channels = convention.channels.values()
    padded, paired = (frozenset(each.site for each in channels if getattr(each, sort)) for sort in ("padding", "pairs"))
    return Masks(convention, padded, paired, ("right",), tuple(free_arguments(convention)), heard=False)


def causal_sites(reading: Reading) -> set[str]:
    return {site_of(part) for part in reading.attentions if is_causal(part)}


@dataclass
class _Search:
    prober: Prober
    convention: Convention  # gains its channels and pad ids here
    findings: list[Finding] = field(default_factory=list)
    padded: set[str] = field(default_factory=set)
    paired: set[str] = field(default_factory=set)
    idle: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # second spellings of a mask, refused beside the first
    sides: tuple[str, ...] = SIDES
    unread: bool = False
    declared: dict[str, Channel] = field(default_factory=dict)

    @property
    def sites(self) -> list[str]:
        return list(self.prober.heads)

    @property
    def ordered(self) -> set[str]:
        """The sites that have a causal mask, or can be given one."""
        return self.paired | causal_sites(self.prober.reading)

    def read_arguments(self) -> None:
        convention, ranks = self.convention, {}
        free = [
            name
            for name, parameter in convention.parameters.items()
            if convention.arguments.get(name, NONE if parameter.default is None else None) is NONE
            or name in convention.channels
            if not (NO_TENSOR.search(str(parameter.annotation)) or is_no_mask(name))
        ]
        for name in sorted(free, key=lambda name: not MASK_NAME.search(name)):
            covered = self.padded >= {*self.sites} and "self" in self.ordered
            if MASK_NAME.search(name) or not covered:
                ranks[name] = self._read_argument(name)
        self.idle = [name for name in free if ranks.get(name, IDLE) >= IDLE]
        self._share_out()
        self._judge_idle({name: ranks[name] for name in self.idle if MASK_NAME.search(name)})
        self._judge_together()

    def _read_argument(self, name: str) -> int:
        prober, convention = self.prober, self.convention
        probes = prober.probes(convention, name, convention.sizes)
        if MASK_NAME.search(name) and all(probe.rank == NOT_UNDERSTOOD for probe in probes):
            self.findings += [] if probes else refuses_every_mask(prober.borrowed, prober.reading, prober.refused)
            at_the_end = [
                each for each in prober.probes(convention, name, convention.sizes, ["right"]) if each.rank == OBEYED
            ]
            for obeyed in at_the_end[:1]:
                leaking = [
                    each for probe in probes if probe.channel == obeyed.channel for each in probe.answers if each.leaks
                ]
                self._say(causes.PADDING_SIDE, leaking, "", f"Confirmed by passing `{name}` as {obeyed.channel}.")
                self.sides = self.sides if leaking else ("right",)
            telling = prober.telling_sizes(convention.sizes)
            probes += at_the_end or [probe for sizes in telling for probe in prober.probes(convention, name, sizes)]
        chosen = min(probes, key=lambda probe: probe.rank, default=None)
        if chosen and chosen.rank > OBEYED and not (MAY_MASK.search(name) or convention.is_required(name)):
            return IDLE  # nothing says that it is a mask, so it cannot be a faulty one
        tried = [chosen.channel] if chosen else [each.channels[name] for each, _, _ in prober.refused[:1]]
        if tried and MASK_NAME.search(name) and not (chosen and chosen.rank == OBEYED):
            self.declared[name] = tried[0]
        if chosen and chosen.rank < IDLE:
            self._adopt(name, prober.with_pairs(convention, name, chosen, "self" in self.ordered))
        return chosen.rank if chosen else NOT_UNDERSTOOD

    def _say(self, cause: Cause, answers: list[Answer], detail: str, evidence: str) -> None:
        assert self.prober.reading.wiring
        for answer in answers:
            role = self.prober.reading.wiring.roles[answer.part]
            finding = answer.part.finding(Deviation(cause, detail, None, answer.nodes, evidence), role)
            self.findings.append(replace(finding, picture=answer.picture))

    def _judge(self, what: str, probe: Probe) -> set[str]:
        """The sites that the mask reaches."""
        channel, evidence = probe.channel, f"Confirmed by passing {what} as {probe.channel}."
        heard, keys, subject = probe.having(*HEARD), SITES[channel.site][1], what.capitalize()
        sites = {answer.site for answer in heard}
        for answer in probe.having(Reaction.DEVIATES):
            assert answer.deviation
            self._say(answer.deviation.cause, [answer], answer.deviation.detail, evidence)
        self._say(INVERTED, probe.having(Reaction.INVERTS), "another" if probe.having(Reaction.OBEYS) else "", evidence)
        on_queries = [each for each in probe.having(Reaction.ON_QUERIES) if SITES[each.site][1] == keys and not sites]
        on_queries = [each for each in on_queries if not is_causal(each.part)]  # its own mask hides trailing padding
        self._say(causes.QUERY_AXIS, on_queries, "", evidence)
        deaf = [answer for answer in probe.having(Reaction.IGNORES) if answer.site in sites]
        self._say(causes.IGNORED, deaf, f"{subject} reaches some layers and not others", evidence)
        lost = [] if channel.pairs else probe.having(Reaction.DROPS_CAUSAL)
        self._say(causes.REPLACED, lost, f"With {what}, the causal mask is lost", evidence)
        wrong = [answer for answer in heard if SITES[answer.site][1] != keys]
        self._say(
            causes.MISDIRECTED,
            wrong,
            f"{subject} falls on {' and on '.join(WORDS[s] for s in sorted(sites))}",
            evidence,
        )
        return sites

    def _adopt(self, name: str, probe: Probe) -> None:
        sites = self._judge(f"`{name}`", probe)
        channel = replace(probe.channel, causal=probe.channel.pairs and bool(probe.having(Reaction.DROPS_CAUSAL)))
        if len(sites) > 1:  # [query, key] cannot mean the same to two attentions
            channel = replace(channel, pairs=False)
        fits = probe.sizes == self.prober.reading.body_case(self.convention.sizes).sizes
        joined = self.convention.given({name: channel})
        if fits and self.convention.covers(channel) and self.prober.refuses_all(joined):
            self.left_out.append(name)
            return
        self.padded |= sites if channel.padding else set()
        self.paired |= sites if channel.pairs else set()
        if fits:  # a mask that runs only at telling sizes cannot be passed to the clauses
            self.convention = joined

    def _share_out(self) -> None:
        """Where one argument is for padding alone, the other one carries the query-by-key mask alone."""
        channels = self.convention.channels
        narrow = {SITES[each.site][1] for each in channels.values() if each.padding and not each.pairs}
        both = {name: each for name, each in channels.items() if each.pairs and SITES[each.site][1] in narrow}
        self.convention = self.convention.given({name: replace(each, padding=False) for name, each in both.items()})

    def _at(self, sites: list[str]) -> list[Answer]:
        return [Answer(part, Reaction.IGNORES) for part in self.prober.reading.attentions if site_of(part) in sites]

    def _judge_idle(self, ranks: dict[str, int]) -> None:
        short = [site for site in self.sites if site not in self.padded or site not in self.ordered]
        short = [site for site in short if SITES[site][1] not in self.convention.shapes]  # no mask over vectors fits it
        alone = {each.site for each in self.convention.channels.values() if each.padding and not each.pairs}
        for name, rank in ranks.items():
            if FOR_CROSS.search(name) and "cross" not in self.sites:
                continue
            if self.convention.samples and IS_PADDING_MASK(name):  # it has a law of its own
                continue
            if rank == IDLE:
                suspects = self._at([site for site in self.sites if site not in alone] if "pad" in name else short)
                self._say(
                    causes.IGNORED,
                    suspects,
                    f"`{name}` has no effect",
                    "Observed: every attention answers as without it.",
                )
            elif any(site not in self.padded | self.paired for site in self.sites):
                self.findings.append(causes.UNREAD.seen(f"`{name}`"))
                self.unread = True

    def _judge_together(self) -> None:
        channels = self.convention.channels.values()
        for site in self.padded & self.paired if not self.findings else ():
            if not any(each.site == site and each.padding and each.pairs for each in channels):
                both = Channel(site, FULL[0], BLOCKED, padding=True, pairs=True)
                case = self.prober.masked(self.convention.sizes, both)
                probe = self.prober.listen(self.convention, case, both.hidden(case), both)
                if probe and all(each.reaction is Reaction.OBEYS for each in probe.answers if each.site == site):
                    continue
                for kept in (replace(both, padding=False), replace(both, pairs=False)):
                    probe = self.prober.listen(self.convention, case, kept.hidden(case), both)
                    lost = [answer for answer in probe.having(Reaction.OBEYS) if answer.site == site] if probe else []
                    detail = (
                        f"Given both masks, attention loses the {'query-by-key' if kept.padding else 'padding'} mask"
                    )
                    self._say(causes.REPLACED, lost, detail, "Confirmed: it hides just what the other mask hides.")

    def read_pad_ids(self, stated: list[int]) -> None:
        for stream in self.convention.tokens:
            sites = [site for site in self.sites if SITES[site][1] == stream]
            ids = [each for each in self.convention.special if sites and 0 <= each < self.convention.widths[stream]]
            pad_id = next((each for each in ids if self._hides_id(stream, sites[0], each)), None)
            if pad_id is not None:
                self.convention = replace(self.convention, pad_ids={**self.convention.pad_ids, stream: pad_id})
            if pad_id is not None and stated and pad_id not in stated:
                self.findings.append(
                    causes.PAD_ID.seen(f"{pad_id}, though the pad id is {stated[0]}", "Observed in the trace.")
                )

    def _hides_id(self, stream: str, site: str, pad_id: int) -> bool:
        neutral = {name: replace(each, padding=False) for name, each in self.convention.channels.items()}
        convention = replace(self.convention, pad_ids={stream: pad_id}).given(neutral)
        channel = Channel(site, "b k", f"id {pad_id}", padding=True)
        for sides in ANY_SIDE, ("right",):  # a model that counts its words takes padding at the end only
            case = self.prober.masked(convention.sizes, channel, sides)
            probe = self.prober.listen(convention, case, channel.hidden(case), channel)
            if not (probe and probe.having(Reaction.UNKNOWN)):
                self.sides = self.sides if sides is ANY_SIDE else sides
                break
        if not probe or len(probe.having(Reaction.IGNORES)) == len(probe.answers):
            return False
        self.padded |= self._judge("the pad id", probe)
        self.findings += [causes.UNREAD.seen("the pad id")] if probe.having(Reaction.UNKNOWN) else []
        return True

    def judge_padding(self, is_padded: bool) -> None:
        """A model that knows of padding must hide it from every attention, unless a causal mask does so."""
        keyed = {SITES[site][1] for site in self.padded}
        for site in self.sites:
            hidden_anyway = site == "self" and (site in self.ordered or "cross" in self.sites)
            if (
                site not in self.padded
                and not hidden_anyway
                and (SITES[site][1] in keyed or (is_padded and SITES[site][1] in self.convention.tokens))
            ):
                evidence = "Observed: no argument and no id keeps it from attending to padded keys."
                self._say(causes.UNMASKED, self._at([site]), WORDS[site], evidence)
