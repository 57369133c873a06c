"""Find what each remaining argument means as a mask, which id is padding, and whether every attention is told."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..calling.channel import ATTEND, BLOCKED, CODES, FULL, PADDING, PAIRS, Channel
from ..calling.convention import NONE, Convention
from ..core.case import SITES, Case, Sizes, blocked, draw_padding, draw_pairs
from ..core.causes import Cause, Finding
from ..tracing.ops import REFUSALS
from ..tracing.trace import Trace
from .listener import (
    DEVIATES,
    DROPS_CAUSAL,
    IGNORES,
    INVERTS,
    OBEYS,
    ON_QUERIES,
    UNKNOWN,
    Answer,
    Listener,
)
from .masking import IGNORED, INVERTED, MISDIRECTED, PAD_ID, QUERY_AXIS, REPLACED, UNMASKED, UNREAD

MASK_NAME = re.compile(r"mask(?!ed)|valid_len", re.I)
NO_TENSOR = re.compile(r"^(?!.*Tensor).*\b(str|bool|int|float|dict|Dict)\b")
FOR_CROSS = re.compile(r"cross|memory|encoder|enc_|context|kv_", re.I)
WORDS = {"self": "self-attention", "cross": "cross-attention", "source": "the encoder"}


@dataclass
class Probe:
    """What came of one encoding of one mask."""

    channel: Channel
    answers: list[Answer]
    sizes: Sizes

    def having(self, *reactions: int) -> list[Answer]:
        return [answer for answer in self.answers if answer.reaction in reactions]

    @property
    def rank(self) -> int:
        """Lower is a better account of what the argument means."""
        obeying = self.having(OBEYS, DROPS_CAUSAL)
        if self.having(UNKNOWN) or not any(
            answer.site == self.channel.site for answer in obeying + self.having(DEVIATES, ON_QUERIES)
        ):
            return 4 if self.having(UNKNOWN, INVERTS) or obeying else 3
        if not obeying:
            return 1 if self.having(DEVIATES) else 2
        return 1 if self.having(DEVIATES, INVERTS) else 0


@dataclass
class Masks:
    convention: Convention  # gains its channels and pad ids here
    trace: Callable[[Convention, Case], Trace]
    case: Callable[[Convention, Sizes], Case]
    listener: Listener
    findings: list[Finding] = field(default_factory=list)
    padded: set[str] = field(default_factory=set)  # sites
    paired: set[str] = field(default_factory=set)
    idle: list[str] = field(default_factory=list)  # arguments that were not exercised
    unread_names: list[str] = field(default_factory=list)
    unheard: Trace | None = None  # one pass with a mask that had no effect

    def __post_init__(self) -> None:
        self.sites = list(dict.fromkeys(site for _, site in self.listener.attentions))
        self.heads = {site: stage.fit.base.heads for stage, site in self.listener.attentions if stage.fit}
        self.causal = {site for stage, site in self.listener.attentions if stage.fit and stage.fit.form.built_in}

    def read_arguments(self) -> None:
        convention = self.convention
        free = [
            name
            for name, parameter in convention.parameters.items()
            if convention.arguments.get(name) is NONE
            or name in convention.channels
            or (name not in convention.arguments and parameter.default is None)
        ]
        free = [name for name in free if not NO_TENSOR.search(str(convention.parameters[name].annotation))]
        ranks = {}
        for name in sorted(free, key=lambda name: not MASK_NAME.search(name)):
            if MASK_NAME.search(name) or not self._covered():
                probes = self._probe(name, convention.sizes)
                if MASK_NAME.search(name) and all(probe.rank == 4 for probe in probes):
                    probes += [probe for sizes in self._telling_sizes() for probe in self._probe(name, sizes)]
                chosen = min(probes, key=lambda probe: probe.rank, default=None)
                ranks[name] = 4 if chosen is None else chosen.rank
                if chosen and chosen.rank < 3:
                    self._adopt(name, self._with_pairs(name, chosen))
        self.idle = [name for name in free if ranks.get(name, 3) > 2]
        self._share_out()
        self._judge_idle({name: ranks[name] for name in self.idle if MASK_NAME.search(name)})
        self._judge_together()

    def _covered(self) -> bool:
        return self.padded >= set(self.sites) and "self" in self.paired | self.causal

    def _telling_sizes(self) -> Iterator[Sizes]:
        """Some misplaced masks run only when two sizes happen to be equal."""
        sizes = self.convention.sizes
        if "cross" in self.sites and sizes.length != sizes.memory_length:
            yield replace(sizes, memory_length=sizes.length)
        if (heads := self.heads[self.sites[0]]) not in (1, sizes.batch, sizes.length, sizes.memory_length):
            yield replace(sizes, batch=heads)

    def _masked(self, convention: Convention, sizes: Sizes, channel: Channel) -> Case:
        case, generator = self.case(convention, sizes), torch.Generator().manual_seed(0)
        keys = SITES[channel.site][1]
        sides = ("right",) if channel.axes == "b" else ("inner", "right", "left")
        if channel.padding:
            case = case.with_masks({keys: draw_padding(sizes.batch, sizes.of(keys), sides, generator)})
        if channel.pairs:
            pairs = draw_pairs(blocked(case.bias(channel.site))[:, 0], generator)
            case = case.with_masks(case.padding, {channel.site: pairs})
        return case

    def _listen(self, convention: Convention, case: Case, hidden: Tensor, channel: Channel) -> Probe | None:
        try:
            trace = self.trace(convention, case)
        except REFUSALS:
            return None
        hidden = hidden if channel.pairs else hidden[:, :, :1]
        answers = self.listener.answers(trace, lambda site: hidden, SITES[channel.site][1] if channel.padding else None)
        if answers and not self.unheard and all(answer.reaction == IGNORES for answer in answers):
            self.unheard = trace
        return None if answers is None else Probe(channel, answers, case.sizes)

    def _probe(self, name: str, sizes: Sizes) -> list[Probe]:
        """Encodings in turn, until one is obeyed."""
        probes: list[Probe] = []
        for channel in self._channels(name):
            case, refused = self._masked(self.convention, sizes, channel), set()
            for code in CODES[:1] if channel.axes == "b" else CODES:
                if (is_bool := code in (BLOCKED, ATTEND)) in refused:
                    continue
                channel = replace(channel, code=code)
                if not (probe := self._pass(name, channel, case)):
                    refused.add(is_bool)
                elif probe.rank == 0 and (channel.padding or all(each.rank > 2 for each in probes)):
                    return [probe]
                else:
                    probes.append(probe)
            # Enough: it does nothing whatever it holds, or it is a mask in a way that has been explained.
            idle = len(probes) > 2 and all(each.rank == 3 for each in probes)
            if idle or any(each.rank < 2 and each.channel.axes == channel.axes for each in probes):
                break
        return probes

    def _channels(self, name: str) -> list[Channel]:
        """Every site and shape, the likeliest for this name first."""
        like_torch = any("padding_mask" in other for other in self.convention.parameters)
        groups = PADDING + FULL + PAIRS if "pad" in name or self.convention.tokens else FULL + PADDING + PAIRS
        groups = PAIRS[:1] + groups if like_torch and "pad" not in name else groups
        likely = (
            "source"
            if re.search("src|source", name) and "source" in self.sites
            else "cross"
            if FOR_CROSS.search(name) or "src" in name
            else "self"
        )
        sites = sorted(self.sites, key=lambda site: (site != likely, (site == "self") != (likely == "self")))
        shapes = [(site, axes) for axes in dict.fromkeys(groups) for site in sites]
        return [
            Channel(site, axes, BLOCKED, self.heads[site], axes not in PAIRS, axes not in PADDING)
            for site, axes in shapes
        ]

    def _pass(self, name: str, channel: Channel, case: Case) -> Probe | None:
        """One argument carries the case's masks, and the others are neutral."""
        neutral = {other: replace(each, padding=False, pairs=False) for other, each in self.convention.channels.items()}
        return self._listen(self.convention.given({**neutral, name: channel}), case, channel.hidden(case), channel)

    def _with_pairs(self, name: str, probe: Probe) -> Probe:
        """An argument that takes padding by broadcasting may take a whole query-by-key mask as well."""
        channel = replace(probe.channel, axes=probe.channel.axes.replace("1 k", "q k"), pairs=True)
        if channel.axes not in FULL or channel.axes == probe.channel.axes:
            return probe
        if {answer.site for answer in probe.having(OBEYS, DROPS_CAUSAL, DEVIATES, INVERTS)} != {channel.site}:
            return probe
        wider = self._pass(name, channel, self._masked(self.convention, self.convention.sizes, channel))
        return wider if wider and wider.rank <= probe.rank else probe

    def _say(self, cause: Cause, answers: list[Answer], detail: str, evidence: str) -> None:
        for answer in answers:
            self.findings.append(replace(answer.stage.finding(cause, detail, evidence), picture=answer.picture))

    def _judge(self, what: str, probe: Probe) -> set[str]:
        """The sites that the mask reaches."""
        channel, evidence = probe.channel, f"Confirmed by passing {what} as {probe.channel}."
        heard = probe.having(OBEYS, DROPS_CAUSAL, DEVIATES, INVERTS)
        sites = {answer.site for answer in heard}
        for answer in probe.having(DEVIATES):
            assert answer.deviation
            self._say(answer.deviation.cause, [answer], answer.deviation.detail, evidence)
        self._say(
            INVERTED, probe.having(INVERTS), "another" if probe.having(OBEYS) else "the code that builds it", evidence
        )
        if not sites:
            self._say(
                QUERY_AXIS,
                [each for each in probe.having(ON_QUERIES) if SITES[each.site][1] == SITES[channel.site][1]],
                "",
                evidence,
            )
        deaf = [answer for answer in probe.having(IGNORES) if answer.site in sites]
        self._say(IGNORED, deaf, f"{what.capitalize()} reaches some layers and not others", evidence)
        if not channel.pairs:
            self._say(REPLACED, probe.having(DROPS_CAUSAL), f"With {what}, the causal mask is lost", evidence)
        wrong = [answer for answer in heard if SITES[answer.site][1] != SITES[channel.site][1]]
        self._say(
            MISDIRECTED,
            wrong,
            f"{what.capitalize()} falls on {' and on '.join(WORDS[s] for s in sorted(sites))}",
            evidence,
        )
        return sites

    def _adopt(self, name: str, probe: Probe) -> None:
        sites = self._judge(f"`{name}`", probe)
        channel = replace(probe.channel, causal=probe.channel.pairs and bool(probe.having(DROPS_CAUSAL)))
        if len(sites) > 1:  # [query, key] cannot mean the same to two attentions
            channel = replace(channel, pairs=False)
        self.padded |= sites if channel.padding else set()
        self.paired |= sites if channel.pairs else set()
        # A mask that runs only at telling sizes cannot be passed to the clauses.
        if probe.sizes == self.case(self.convention, self.convention.sizes).sizes:
            self.convention = self.convention.given({name: channel})

    def _share_out(self) -> None:
        """Where one argument is for padding alone, the other one carries the query-by-key mask alone."""
        channels = self.convention.channels
        narrow = {SITES[each.site][1] for each in channels.values() if each.padding and not each.pairs}
        both = {name: each for name, each in channels.items() if each.pairs and SITES[each.site][1] in narrow}
        self.convention = self.convention.given({name: replace(each, padding=False) for name, each in both.items()})

    def _judge_idle(self, ranks: dict[str, int]) -> None:
        short = [site for site in self.sites if site not in self.padded or site not in self.paired | self.causal]
        alone = {each.site for each in self.convention.channels.values() if each.padding and not each.pairs}
        for name, rank in ranks.items():
            if FOR_CROSS.search(name) and "cross" not in self.sites:
                continue
            suspects = [site for site in self.sites if site not in alone] if "pad" in name else short
            stages = [Answer(stage, site, IGNORES) for stage, site in self.listener.attentions if site in suspects]
            if rank == 3:
                self._say(
                    IGNORED, stages, f"`{name}` has no effect", "Observed: every attention answers as without it."
                )
            elif any(site not in self.padded | self.paired for site in self.sites):
                self.findings.append(UNREAD.seen(f"`{name}`"))
                self.unread_names.append(name)

    def _judge_together(self) -> None:
        channels = self.convention.channels.values()
        for site in self.padded & self.paired if not self.findings else ():
            if not any(each.site == site and each.padding and each.pairs for each in channels):
                both = Channel(site, FULL[0], BLOCKED, padding=True, pairs=True)
                case = self._masked(self.convention, self.convention.sizes, both)
                for kept in (replace(both, padding=False), replace(both, pairs=False)):
                    probe = self._listen(self.convention, case, kept.hidden(case), both)
                    lost = [answer for answer in probe.having(OBEYS) if answer.site == site] if probe else []
                    detail = (
                        f"Given both masks, attention loses the {'query-by-key' if kept.padding else 'padding'} mask"
                    )
                    self._say(REPLACED, lost, detail, "Confirmed: the other mask alone reproduces its output.")

    def read_pad_ids(self, stated: list[int]) -> None:
        for stream in self.convention.tokens:
            sites = [site for site in self.sites if SITES[site][1] == stream]
            for pad_id in (
                each for each in self.convention.special if sites and 0 <= each < self.convention.widths[stream]
            ):
                convention = replace(self.convention, pad_ids={stream: pad_id})
                neutral = {name: replace(each, padding=False) for name, each in convention.channels.items()}
                channel = Channel(sites[0], "b k", f"id {pad_id}", padding=True)
                case = self._masked(convention, convention.sizes, channel)
                probe = self._listen(convention.given(neutral), case, channel.hidden(case), channel)
                if probe and len(probe.having(IGNORES)) < len(probe.answers):
                    self.padded |= self._judge("the pad id", probe)
                    self.findings += [UNREAD.seen("the pad id")] if probe.having(UNKNOWN) else []
                    self.convention = replace(self.convention, pad_ids={**self.convention.pad_ids, stream: pad_id})
                    if stated and pad_id not in stated:
                        self.findings.append(
                            PAD_ID.seen(f"{pad_id}, though the pad id is {stated[0]}", "Observed in the trace.")
                        )
                    break

    def judge_padding(self, is_padded: bool) -> None:
        """A model that knows of padding must hide it from every attention, unless a causal mask does so."""
        keyed = Counter(SITES[site][1] for site in self.padded)
        for stage, site in self.listener.attentions:
            hidden_anyway = site == "self" and (site in self.causal | self.paired or "cross" in self.sites)
            if site not in self.padded and not hidden_anyway and (keyed[SITES[site][1]] or is_padded):
                evidence = "Observed: no argument and no id keeps it from attending to padded keys."
                self.findings.append(stage.finding(UNMASKED, WORDS[site], evidence))
