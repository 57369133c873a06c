"""A subject is a module behind one canonical interface: call it, read and load its weights by role."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn

from .case import SIDES, SITES, Case, Sizes, blocked, draw_padding, draw_pairs, future
from .clause import Clause, Need
from .compare import COARSE, EXACT, Result, assert_same, difference
from .design import Design
from .evidence import Evidence
from .formula import Sinusoid, Weights
from .gradients import gradients_of
from .measured import Measured
from .weights import Slot


@dataclass
class Subject:
    module: nn.Module
    kind: str
    call: Callable[[Case], Tensor]
    widths: dict[str, int]  # per stream; for a whole model, the number of token ids
    design: Design | None = None  # what it is meant to compute
    slots: dict[str, Slot] = field(default_factory=dict)
    padded: tuple[str, ...] = ()  # the streams whose padding it can be told
    paired: tuple[str, ...] = ()  # the sites that take a query-by-key mask
    sides: tuple[str, ...] = SIDES  # where it allows padding
    causal: bool = False  # without being given a mask
    offers: frozenset[Need] = frozenset()  # beyond what follows from the other fields
    attention_weights: Callable[[Case], Tensor] | None = None
    table: Sinusoid | None = None
    pad_id: int | None = None
    vectors: tuple[str, ...] = ()  # the inputs of a whole model that are not token ids
    dropout: float = 0.0
    tolerance: float = EXACT
    sizes: Sizes = Sizes()
    device: torch.device = torch.device("cpu")
    exempt: tuple[Tensor, ...] = ()  # parameters that are not expected to learn: frozen, or in a spare head
    computed: frozenset[str] = frozenset()  # the roles with no gradient of their own: computed, or of a shared layer
    measured: tuple[Measured, ...] = ()
    mixtures: tuple[Callable[[Tensor], Tensor], ...] = ()  # each block of routed experts, on [batch, length, width]
    has_rows: bool = True  # False where the batch axis of a given call was not found
    frozen: tuple[Tensor, ...] = ()  # the parameters that it came with and does not train
    options: Mapping[str, Parameter] = field(default_factory=dict)  # the arguments that `call` leaves alone
    call_with: Callable[[Case, Mapping[str, Any]], Tensor] | None = None  # values for some of those
    returned: Callable[[Case], Tensor] | None = None  # the output with the axes that the module gave it
    arguments: Mapping[str, str] = field(default_factory=dict)  # by stream, the names of a given call's other inputs
    results: Callable[[Case], list[Tensor]] | None = None  # all that such a call returns
    bypassed: Callable[[Case], Tensor] | None = None  # the output if each layer passes its input on
    plane: tuple[int, ...] = ()  # the sides of the one that its positions stand on
    joined: Mapping[str, bool] = field(default_factory=dict)  # for two streams that meet: whether it has no order
    samples: tuple[int, ...] = ()  # the shape of one row, where it is a sound or a spectrogram
    own_dtype: Callable[[], Evidence] | None = None  # calls it in the dtype that it came in
    differentiate: Callable[[Tensor, list[Tensor], Tensor], list[Tensor | None]] = gradients_of

    def __call__(self, case: Case) -> Tensor:
        return self.scored(self.call(case), case)

    def given(self, **values: Any) -> "Subject":
        """With values for some of its `options`."""
        call_with = self.call_with
        assert call_with
        return replace(self, call=lambda case: call_with(case, values))

    def scored(self, output: Tensor, case: Case) -> Tensor:
        """Without a contract, a module may return anything at a padded position."""
        if Need.CONTRACT in self.offers or "x" not in case.padding or output.shape[:2] != case.x.shape[:2]:
            return output
        return output.masked_fill(blocked(case.padding["x"])[..., None], 0)

    def formula(self, case: Case, dropout: float = 0.0) -> Tensor:
        assert self.design
        return self.scored(self.design(self.weights(), case, dropout), case)

    def lacks(self, clause: Clause) -> list[Need]:
        follows = {
            Need.ROLES: self.design is not None,
            Need.SLOTS: self.design is not None or (bool(self.slots) and Need.DOUBT in self.offers),
            Need.MEMORY: "memory" in self.widths,
            Need.PADDING: bool(self.padded),
            Need.PAIRS: bool(self.paired),
            Need.CAUSAL: self.causal or "self" in self.paired,
            Need.WEIGHTS: self.attention_weights is not None,
            Need.SINUSOID: self.table is not None,
            Need.WRITABLE: not self.computed,
            Need.ROTARY: any(each.turns for each in self.measured),
            Need.GROUPS: any(len(set(each.key_of)) < len(each.key_of) for each in self.measured),
            Need.WINDOW: any(each.window for each in self.measured),
            Need.EXPERTS: bool(self.mixtures),
            Need.ROWS: self.has_rows,
            Need.OPTIONS: bool(self.options),
            Need.ARGUMENTS: bool(self.arguments),
            Need.BYPASS: self.bypassed is not None,
            Need.PLANE: bool(self.plane),
            Need.STREAMS: bool(self.joined),
            Need.SAMPLES: bool(self.samples),
            Need.OWN_DTYPE: self.own_dtype is not None,
            Need.FLOAT64: self.tolerance == EXACT,
        }
        return [need for need in Need if need in clause.needs and not (need in self.offers or follows.get(need))]

    def weights(self) -> dict[str, Tensor]:
        """By role. The tensors may share the module's memory."""
        return {role: slot.read() for role, slot in self.slots.items()}

    def load(self, weights: Weights) -> None:
        for role, value in weights.items():
            self.slots[role].write(value)

    @contextmanager
    def loaded(self, weights: Weights) -> Iterator[None]:
        """Chosen weights for a while. A bias that the module lacks is passed over."""
        before = {role: self.slots[role].read().clone() for role in weights if role in self.slots}
        self.load({role: weights[role] for role in before})
        try:
            yield
        finally:
            self.load(before)

    @contextmanager
    def training(self, seed: int = 0) -> Iterator[None]:
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(seed)
            self.module.train()
            try:
                yield
            finally:
                self.module.eval()

    def backward(self, case: Case, leaves: list[Tensor]) -> list[Tensor | None]:
        """It runs down to the inputs, or torch would skip a hand-written backward that holds only weights."""
        starts = {stream: x.clone().requires_grad_() for stream, x in case.inputs.items() if _is_constant(x)}
        output = self(case.with_inputs(**{stream: x.clone() for stream, x in starts.items()}))
        if not (output.requires_grad and leaves):
            return [None] * len(leaves)
        upstream = case.noise(output, draw=7)
        try:
            return self.differentiate(output, [*leaves, *starts.values()], upstream)[: len(leaves)]
        except RuntimeError as error:
            raise AssertionError(f"the backward pass fails: {error}") from error

    def gradients(self, case: Case, roles: Iterable[str] | None = None) -> dict[str, Tensor]:
        """Of every input and weight, under a random upstream gradient: behind a norm, a plain sum has none."""
        case = case.map_inputs(lambda tensor: tensor.clone().requires_grad_(tensor.is_floating_point()))
        inputs = {stream: tensor for stream, tensor in case.inputs.items() if tensor.requires_grad}
        slots = {role: self.slots[role] for role in roles or self.slots if role not in self.computed}
        leaves = {id(p): p for slot in slots.values() for p in slot.parameters if p.requires_grad}
        leaves |= {id(tensor): tensor for tensor in inputs.values()}
        found = dict(zip(leaves, self.backward(case, list(leaves.values())), strict=True))

        def of(tensor: Tensor) -> Tensor:
            gradient = found.get(id(tensor))
            return torch.zeros_like(tensor) if gradient is None else gradient

        by_stream = {stream: of(tensor) for stream, tensor in inputs.items()}
        return by_stream | {role: slot.read(of) for role, slot in slots.items()}

    def assert_same(self, actual: Result, expected: Result) -> None:
        # With float32 steps, one ReLU on the other side of zero moves a gradient by up to 3e-3.
        gradients_of_coarse = self.tolerance > EXACT and not isinstance(expected, Tensor)
        assert_same(actual, expected, 1000 * COARSE if gradients_of_coarse else self.tolerance)

    def assert_differs(self, actual: Tensor, other: Tensor) -> None:
        assert difference(actual, other) > self.tolerance / 10, "the output did not change"

    def case(self, seed: int = 0, sizes: Sizes | None = None, masked: bool = True) -> Case:
        """Seeded inputs under every mask that the subject takes. No query is left without a key."""
        sizes = sizes or self.sizes
        generator = torch.Generator().manual_seed(seed)
        inputs = {stream: self._draw(stream, sizes, generator) for stream in self.widths}
        sides = [side for side in self.sides if not (self.causal and side == "left")]
        padded, paired = (self.padded, self.paired) if masked else ((), ())
        padding = {stream: draw_padding(sizes.batch, sizes.of(stream), sides, generator) for stream in padded}
        if self.pad_id is not None:
            inputs |= {
                stream: inputs[stream].masked_fill(mask, self.pad_id)
                for stream, mask in padding.items()
                if stream not in self.vectors
            }
        pairs = {}
        for site in paired:
            hidden = blocked(Case(inputs, padding).bias(site))[:, 0]
            pairs[site] = draw_pairs(hidden | future(*hidden.shape[1:]) if self.causal else hidden, generator)
        case = Case(inputs, padding, pairs, seed)
        return case.map_inputs(lambda tensor: tensor.to(self.device)).map_masks(lambda mask: mask.to(self.device))

    def _draw(self, stream: str, sizes: Sizes, generator: torch.Generator) -> Tensor:
        shape, width = (sizes.batch, sizes.of(stream)), self.widths[stream]
        if self.kind != "model" or stream in self.vectors:
            return torch.randn(*shape, width, generator=generator, dtype=torch.float64)
        return draw_tokens(*shape, width, [self.pad_id], generator)

    @property
    def sites(self) -> list[str]:
        assert self.design
        return [site for site in SITES if any(form.site == site for form in self.design.attentions)]


def _is_constant(x: Tensor) -> bool:
    return x.is_floating_point() and not x.requires_grad


def draw_tokens(
    batch: int, length: int, vocabulary: int, avoid: Container[int | None], generator: torch.Generator
) -> Tensor:
    """Distinct within a row as far as the vocabulary allows. The lowest ids are left out, as they are often special."""
    ids = torch.tensor([i for i in range(min(3, vocabulary // 3), min(vocabulary, 64)) if i not in avoid] or [0])
    order = torch.rand(batch, len(ids), generator=generator, dtype=torch.float32).argsort()
    return ids[order[:, torch.arange(length) % len(ids)]]
