"""Where a weight lives inside a module, and how weights are drawn."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate

import torch
from torch import Tensor, nn


@dataclass(frozen=True, eq=False)
class Slot:
    """A weight by role: a range of one parameter's rows, or entries of several, indexed as if flattened end to end.

    An index of -1 stands for a zero that no parameter holds. A weight that is computed from parameters, as by pruning,
    is held as a plain tensor and cannot be written.
    """

    parameters: tuple[Tensor, ...]
    index: Tensor | slice = field(default_factory=lambda: slice(None))
    offset: float = 0.0  # the weight is what is stored plus this, as in a gain of 1 + g

    @classmethod
    def rows(cls, parameter: Tensor, start: int, stop: int) -> "Slot":
        return cls((parameter,), slice(start, stop))

    @classmethod
    def stack(cls, slots: list["Slot"]) -> "Slot":
        """One slot made of the rows of several."""
        return slots[0] if len(slots) == 1 else cls.joined(slots, torch.cat)

    @classmethod
    def joined(cls, slots: list["Slot"], join: Callable[[list[Tensor]], Tensor]) -> "Slot":
        """One slot from several, whose positions `join` arranges."""
        parameters = tuple({id(p): p for slot in slots for p in slot.parameters}.values())
        starts = dict(zip(map(id, parameters), accumulate((p.numel() for p in parameters), initial=0), strict=False))
        pieces = []
        for slot in slots:
            index, own_start = slot.positions().long(), 0
            moved = index.clone()
            for parameter in slot.parameters:
                own = (index >= own_start) & (index < own_start + parameter.numel())
                moved += own * (starts[id(parameter)] - own_start)
                own_start += parameter.numel()
            pieces.append(moved)
        return cls(parameters, join(pieces), slots[0].offset)

    @property
    def writable(self) -> bool:
        return all(isinstance(parameter, nn.Parameter) for parameter in self.parameters)

    @property
    def shape(self) -> torch.Size:
        return (self.read() if isinstance(self.index, slice) else self.index).shape

    @property
    def start(self) -> int:
        """The address of the first entry. Two slots that start at the same one are the same weight."""
        if isinstance(self.index, slice):
            return self._stored(Tensor.detach).data_ptr()
        offset = int(self.index[self.index >= 0][0] if self.index.flatten()[0] < 0 else self.index.flatten()[0])
        for parameter in self.parameters:
            if offset < parameter.numel():
                break
            offset -= parameter.numel()
        return parameter.data_ptr() + offset * parameter.element_size()

    def positions(self) -> Tensor:
        if isinstance(self.index, Tensor):
            return self.index
        return torch.arange(self.parameters[0].numel(), dtype=torch.int32).view(self.parameters[0].shape)[self.index]

    def select(self, rows: Tensor) -> "Slot":
        if isinstance(self.index, slice) and bool((rows.diff() == 1).all()):
            start = (self.index.start or 0) + int(rows[0])
            return replace(self, index=slice(start, start + len(rows)))
        return self.arranged(lambda positions: positions[rows])

    def arranged(self, arrange: Callable[[Tensor], Tensor]) -> "Slot":
        return replace(self, index=arrange(self.positions()))

    def read(self, of: Callable[[Tensor], Tensor] = Tensor.detach) -> Tensor:
        """The weight, or whatever `of` gives for each parameter, such as its gradient. It may share their memory."""
        stored = self._stored(of)
        return stored + self.offset if self.offset and of is Tensor.detach else stored

    def _stored(self, of: Callable[[Tensor], Tensor]) -> Tensor:
        if isinstance(self.index, slice):
            return of(self.parameters[0])[self.index]
        flat = self._flat(of)
        index = self.index.to(flat.device)
        return flat.index_select(0, index.flatten().clamp(min=0)).view(index.shape).masked_fill_(index < 0, 0)

    def write(self, value: Tensor) -> None:
        value = value - self.offset if self.offset else value
        if isinstance(self.index, slice):
            self.parameters[0].data[self.index].copy_(value)
            return
        flat = self._flat(Tensor.detach).clone()
        index, values = self.index.to(flat.device).flatten(), value.to(flat).flatten()
        if bool((index < 0).any()):
            index, values = index[index >= 0], values[index >= 0]
        flat[index] = values
        for parameter, piece in zip(self.parameters, flat.split([p.numel() for p in self.parameters]), strict=True):
            parameter.data.copy_(piece.view_as(parameter))

    def _flat(self, of: Callable[[Tensor], Tensor]) -> Tensor:
        pieces = [of(parameter).flatten() for parameter in self.parameters]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _draw(weight: Tensor, generator: torch.Generator) -> Tensor:
    """A value of about unit gain that float32 holds exactly. Default initialisations hide swapped norms and biases.

    A vector that is positive throughout is taken for a gain, and stays away from zero.
    """
    draw = torch.rand(weight.shape, generator=generator, dtype=torch.float32)
    if sum(size > 1 for size in weight.shape) > 1:
        draw = draw.sub_(0.5).mul_(12**0.5 * weight.numel() ** -0.25)
    elif float((weight > 0).float().mean()) > 0.95:
        draw = draw + 0.5
    else:
        draw = (draw - 0.5) * 0.6
    return draw


def randomise(parameters: Iterable[Tensor], seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    for parameter in parameters:
        parameter.data.copy_(_draw(parameter.data, generator))


def members(module: nn.Module) -> dict[str, nn.Module | nn.Parameter]:
    """Every submodule and parameter by its first path, those in plain lists, tuples and dicts included."""
    found: dict[int, tuple[str, nn.Module | nn.Parameter]] = {}

    def inside(value: object, path: str, depth: int = 0) -> Iterator[tuple[str, nn.Module | nn.Parameter]]:
        if isinstance(value, nn.Module | nn.Parameter):
            yield path, value
        elif isinstance(value, list | tuple | dict) and depth < 3:
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from inside(item, f"{path}.{key}", depth + 1)

    def visit(top: nn.Module | nn.Parameter, path: str) -> None:
        modules = dict(top.named_modules(prefix=path)) if isinstance(top, nn.Module) else {}
        fresh = {name: each for name, each in modules.items() if id(each) not in found}
        parameters = top.named_parameters(prefix=path) if isinstance(top, nn.Module) else [(path, top)]
        for name, member in [*fresh.items(), *parameters]:
            found.setdefault(id(member), (name, member))
        for name, each in fresh.items():
            for attribute, value in vars(each).items():
                for where, member in inside(value, f"{name}.{attribute}".lstrip(".")):
                    if id(member) not in found:
                        visit(member, where)

    visit(module, "")
    return dict(found.values())


def unregistered(module: nn.Module) -> list[str]:
    known = {id(parameter) for parameter in module.parameters()}
    return [name for name, each in members(module).items() if isinstance(each, nn.Parameter) and id(each) not in known]
