"""A convention is how a module wants to be called. It turns a case into arguments, and the result into an output."""

import contextlib
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.case import SITES, Case, Sizes
from ..core.formula import merge_heads, split_heads
from ..core.subject import draw_tokens
from ..tracing.ops import invoke_users_code, leaves
from ..tracing.private import version_of
from .channel import Channel
from .cropping import Crop

BATCH_FIRST, SEQUENCE_FIRST, UNBATCHED = "batch first", "sequence first", "unbatched"
IN_HEADS = "already split into heads"  # two of them


@dataclass(frozen=True, eq=False)
class Filler:
    """An argument that is neither an input nor a mask."""

    make: Callable[[Case], Any]
    size_bound: bool = False  # a tensor from the user's example fits the example's sizes only

    @classmethod
    def of(cls, value: Any) -> "Filler":
        return cls(lambda case: value, any(True for _ in leaves(value)))


NONE = Filler.of(None)
Source = str | Channel | Filler  # a string names a stream


@dataclass(frozen=True, eq=False)
class Convention:
    function: Callable[..., Any]
    parameters: Mapping[str, inspect.Parameter]
    arguments: Mapping[str, Source]
    widths: Mapping[str, int]  # per stream; for token ids, how many there are
    tokens: tuple[str, ...] = ()  # the streams that are token ids
    layout: str = BATCH_FIRST
    sizes: Sizes = Sizes()
    pad_ids: Mapping[str, int] = field(default_factory=dict)
    special: tuple[int, ...] = ()  # ids that the module looks out for, and that are therefore no words
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of one row, where it is an image or the like
    returns: str = ""  # the layout of its output, once that is known
    drops_last: bool = False  # the module cuts the last token off its target, so one more is passed
    pick: int = 0  # which of the tensors that it returns is the output, counted from the likeliest
    crops: int = 0  # from so many positions of a front end on, the layers get only the first few
    is_recorded: bool = False  # whether it is a layer, called as its model was seen to

    @property
    def streams(self) -> dict[str, str]:
        return {name: source for name, source in self.arguments.items() if isinstance(source, str)}

    @property
    def channels(self) -> dict[str, Channel]:
        return {name: source for name, source in self.arguments.items() if isinstance(source, Channel)}

    @property
    def samples(self) -> tuple[int, ...]:
        """The shape of one row, if its one input is a sound or a spectrogram."""
        shape = self.shapes.get("x", ())
        return shape if len(shape) < 3 and len(self.widths) == 1 and not self.crops else ()

    @property
    def is_size_bound(self) -> bool:
        return any(isinstance(each, Filler) and each.size_bound for each in self.arguments.values())

    @property
    def makes_up_tensors(self) -> bool:
        fillers = [each for each in self.arguments.values() if isinstance(each, Filler)]
        return any(isinstance(each.make(self.case()), Tensor) for each in fillers)

    def is_required(self, name: str) -> bool:
        return self.parameters[name].default is inspect.Parameter.empty

    def given(self, arguments: Mapping[str, Source]) -> "Convention":
        return replace(self, arguments={**self.arguments, **arguments})

    def renamed(self, streams: Mapping[str, str]) -> "Convention":
        """With streams exchanged, or merged into one."""
        arguments = {name: streams.get(stream, stream) for name, stream in self.streams.items()}
        widths = {streams.get(stream, stream): width for stream, width in self.widths.items()}
        channels = {name: replace(each, site="self") for name, each in self.channels.items() if "memory" not in widths}
        return replace(self.given({**arguments, **channels}), widths=dict(sorted(widths.items(), key=_x_first)))

    def without(self, stream: str) -> "Convention":
        """With the arguments of one stream left at their defaults."""
        masks = [name for name, each in self.channels.items() if stream in SITES[each.site]]
        arguments = {name: each for name, each in self.arguments.items() if each != stream and name not in masks}
        widths = {other: width for other, width in self.widths.items() if other != stream}
        shapes = {other: shape for other, shape in self.shapes.items() if other != stream}
        tokens = tuple(other for other in self.tokens if other != stream)
        return replace(self, arguments=arguments, widths=widths, shapes=shapes, tokens=tokens)

    def without_optional_inputs(self) -> "Convention":
        """One that was made up may choose a branch that the module was not built for."""
        first = next(iter(self.streams), None)
        kept = {name: each for name, each in self.arguments.items() if name == first or self.is_required(name)}
        return replace(self, arguments=kept)

    def at_length(self, stream: str, length: int) -> "Convention":
        """For a stream of a fixed shape, once it is known how many positions the module makes of it."""
        batch, other = [size for size in (*astuple(self.sizes), 13) if size != length][:2]
        sizes = Sizes(batch, length, other) if stream == "x" else Sizes(batch, other, length)
        return replace(self, sizes=sizes, widths={**self.widths, stream: -(-math.prod(self.shapes[stream]) // length)})

    def vectors(self, widths: Mapping[str, int], sizes: Sizes, seed: int = 0) -> Case:
        """A case for the layers alone."""
        return replace(self, widths=widths, tokens=()).case(seed, sizes)

    def case(self, seed: int = 0, sizes: Sizes | None = None) -> Case:
        sizes, generator = sizes or self.sizes, torch.Generator().manual_seed(seed)

        def draw(stream: str, width: int) -> Tensor:
            if stream in self.tokens:
                return draw_tokens(sizes.batch, sizes.of(stream), width, self.special, generator)
            return torch.randn(sizes.batch, sizes.of(stream), width, generator=generator, dtype=torch.float64)

        return Case({stream: draw(stream, width) for stream, width in self.widths.items()}, seed=seed)

    def covers(self, channel: Channel) -> bool:
        """Whether its mask arguments already carry all that this one would."""
        same = [each for each in self.channels.values() if each.site == channel.site]
        padding, pairs = any(each.padding for each in same), any(each.pairs for each in same)
        return (padding or not channel.padding) and (pairs or not channel.pairs)

    def with_every_mask(self, case: Case) -> Case:
        """So that all of its mask arguments are passed at once. None of them hides anything."""
        sizes, channels = case.sizes, self.channels.values()

        def empty(rows: int, site: str) -> Tensor:
            return torch.zeros(rows, sizes.of(SITES[site][1]), dtype=torch.bool)

        padding = {SITES[each.site][1]: empty(sizes.batch, each.site) for each in channels if each.padding}
        pairs = {each.site: empty(sizes.of(SITES[each.site][0]), each.site) for each in channels if each.pairs}
        return case.with_masks(padding, pairs)

    def __call__(self, case: Case) -> Tensor:
        if self.layout == UNBATCHED and len(case.x) > 1:
            return torch.cat([self(case.rows([row])) for row in range(len(case.x))])
        return self._arranged(self.main_output(case), case.sizes)

    def outputs(self, case: Case) -> list[Tensor]:
        result = self._invoke(case)
        result = torch.from_numpy(result) if isinstance(result, np.ndarray) else result
        if not (tensors := [tensor for tensor in leaves(result) if tensor.is_floating_point() and tensor.ndim]):
            raise TypeError(f"it returns {type(result).__name__}, which holds no float tensor")
        return tensors

    def main_output(self, case: Case) -> Tensor:
        """As the module returns it. A loss, attention weights or a cache may come with it."""
        tensors = self.outputs(case)
        lengths = {case.sizes.length, case.sizes.memory_length} - {1}
        return sorted(tensors, key=lambda x: (x.ndim > 3 or x.shape[-1] in lengths, x.numel() == 1))[self.pick]

    def _invoke(self, case: Case) -> Any:
        inputs = {stream: self._with_pad_id(stream, case) for stream in case.inputs}
        if self.drops_last:
            inputs["x"] = torch.cat([inputs["x"], inputs["x"][:, -1:]], 1)
        originals = {id(tensor): tensor for tensor in inputs.values()}
        shapes = {id(inputs[stream]): self._shape_of(stream, case) for stream in self.shapes}
        copies = {
            key: self._laid_out(x, shapes.get(key)).clone(memory_format=torch.contiguous_format)
            for key, x in originals.items()
        }
        values: dict[str, Any] = {}
        for name, source in self.arguments.items():
            if isinstance(source, str):
                values[name] = copies[id(inputs[source])]
            elif isinstance(source, Filler):
                values[name] = source.make(case)
            else:
                values[name] = source(case) if source.is_needed(case) or self.is_required(name) else None
        args = []
        for name, parameter in self.parameters.items():
            if name not in values or parameter.kind is parameter.KEYWORD_ONLY:
                break
            args.append(values.pop(name))
        with Crop(self.crops) if self.crops else contextlib.nullcontext():
            result = invoke_users_code(self.function, *args, **values)
        if not torch.is_grad_enabled():  # a write to an input shows only here, so that it spoils no other clause
            for key, copy in copies.items():
                if version_of(copy):
                    self._laid_out(originals[key], shapes.get(key)).copy_(copy)
        return result

    def _with_pad_id(self, stream: str, case: Case) -> Tensor:
        tensor, pad_id = case.inputs[stream], self.pad_ids.get(stream)
        return (
            tensor if pad_id is None or stream not in case.padding else tensor.masked_fill(case.padding[stream], pad_id)
        )

    def _shape_of(self, stream: str, case: Case) -> tuple[int, ...]:
        if case.sizes.of(stream) != self.sizes.of(stream):
            raise ValueError("an input of a fixed shape has one length only")
        return self.shapes[stream]

    def _laid_out(self, tensor: Tensor, shape: tuple[int, ...] | None) -> Tensor:
        """An image is cut from a case's vectors, of which there are as many as the layers will see."""
        if shape:
            return tensor.flatten(1)[:, : math.prod(shape)].unflatten(1, shape)  # type: ignore[no-any-return]
        if self.layout == IN_HEADS:
            return split_heads(tensor, 2)
        if self.layout == UNBATCHED:
            return tensor[0]
        return tensor.transpose(0, 1) if self.layout == SEQUENCE_FIRST else tensor

    def _arranged(self, output: Tensor, sizes: Sizes) -> Tensor:
        """Batch first."""
        batch, length = sizes.batch, sizes.length
        flipped = self.layout == SEQUENCE_FIRST
        if not self.arguments:  # a whole table
            return output.reshape(1, -1, output.shape[-1]).narrow(1, 0, length)
        if self.layout == IN_HEADS and output.ndim == 4:
            return merge_heads(output)
        if self.returns and output.ndim == 3:
            return output.transpose(0, 1) if self.returns == SEQUENCE_FIRST else output
        if UNBATCHED in (self.layout, self.returns) and output.ndim == 2 and len(output) == length:
            return output[None]
        if output.ndim == 1:
            return output.view(batch, -1)
        if output.ndim == 2 and len(output) == batch * length != batch:
            output = output.unflatten(0, (length, batch) if flipped else (batch, length))
        elif output.ndim == 2 and len(output) == length != batch:
            return output[None]
        if output.ndim > 3:  # as when a mask of the wrong rank is broadcast
            raise ValueError(f"its output has shape {list(output.shape)}, expected at most three axes")
        if output.ndim == 2:
            return output
        if output.shape[:2] in ((length, batch), (length, 1)) and (flipped or length != batch):
            return output.transpose(0, 1)
        return output.mT if output.shape[1] not in (1, length) and output.shape[2] == length else output


def _x_first(item: tuple[str, int]) -> int:
    return ("x", "memory", "value").index(item[0])
