"""Fill a record from torch's public hooks, and leave the run's results as they would have been."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..tracing.borrow import HALVES
from ..tracing.ops import leaves
from . import surroundings
from .gradients import Held, few_of, movement, size_of_gradients
from .passes import SIGNATURES, Call, Passes, observed
from .record import Backward, Clip, Run, State, Step
from .samples import alive, digest, is_plain, sample, users_line

CLIPS = "clip_grad_norm_", "clip_grad_value_"


@dataclass
class Observer:
    steps: int  # after so many it only lets the run pass
    when_done: Callable[[], None] = lambda: None  # called at each backward pass after that
    run: Run = field(default_factory=Run)
    first_calls: list[Call] = field(default_factory=list)  # of the first micro-batch
    failure: Exception | None = None  # of our own, which must not reach the run

    def __post_init__(self) -> None:
        self._passes = Passes(self.run.validations)
        self._held: dict[Optimizer, Held] = {}
        self._backwards: list[Backward] = []  # since the last step
        self._clips: list[tuple[set[Tensor], Clip]] = []
        self._inputs: list[Tensor] = []  # of the last micro-batch
        self._sentinels: list[Tensor] = []
        self._size = 0.0  # of their gradients after the last backward pass
        self._stepping: list[tuple[Step, list[Tensor], list[Tensor]] | None] = []  # an optimizer may wrap another
        self._is_paused = self._is_in_backward = False
        self._scaler: torch.GradScaler | None = None  # that has scaled the latest loss
        self._schedulers: list[LRScheduler] | None = None

    @property
    def is_done(self) -> bool:
        return any(len(steps) >= self.steps for steps in self.run.by_optimizer)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(register_module_forward_pre_hook(self._entering))
            leaving = self._safely(self._passes.leaving)
            stack.enter_context(register_module_forward_hook(leaving, with_kwargs=True, always_call=True))
            stack.enter_context(register_optimizer_step_pre_hook(self._before_step))
            stack.enter_context(register_optimizer_step_post_hook(self._safely(self._after_step)))
            for name in SIGNATURES:
                loss = observed(getattr(F, name), self._safely(self._passes.scoring))
                stack.enter_context(mock.patch.object(F, name, loss))
            for name in CLIPS:
                clip = self._clipping(getattr(nn.utils, name))
                for owner in nn.utils, nn.utils.clip_grad:
                    stack.enter_context(mock.patch.object(owner, name, clip))
            stack.enter_context(mock.patch.object(torch.GradScaler, "scale", self._scaling(torch.GradScaler.scale)))
            stack.enter_context(mock.patch("torch.autograd.backward", self._differentiating(torch.autograd.backward)))
            yield

    def _entering(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not torch.compiler.is_compiling():
            self.run.checkpoints |= self._is_in_backward
            self._safely(self._passes.entering)(module, args)

    def _safely(self, note: Callable[..., None]) -> Callable[..., None]:
        def safe(*args: Any) -> None:
            if torch.compiler.is_compiling() or self._is_paused:
                return
            try:
                note(*args)
            except Exception as error:
                self.failure, self._is_paused = error, True

        return safe

    def _differentiating(self, backward: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(backward)
        def watched(tensors: Any, *args: Any, **kwargs: Any) -> None:
            if self.is_done or self.failure:
                self._is_paused = True
                self.when_done()
            self._safely(self._before_backward)(tensors)
            before = self._is_paused, self._is_in_backward
            self._is_paused = self._is_in_backward = True  # a checkpoint runs forward and backward passes inside it
            try:
                backward(tensors, *args, **kwargs)
            finally:
                self._is_paused, self._is_in_backward = before
            self._safely(self._after_backward)()

        return watched

    def _before_backward(self, tensors: Any) -> None:
        passes, root = self._passes, next(leaves(tensors))
        self.first_calls = self.first_calls or passes.calls
        self.run.casts |= any(call.autocast["enabled"] or _is_half(call.module) for call in passes.calls)
        for module in (call.module for call in passes.calls):
            if not any(module in known.modules() for known in self.run.models):
                self.run.models.append(module)
        learning = (each for model in self.run.models for each in model.parameters() if each.requires_grad)
        self._sentinels = self._sentinels or few_of([*learning])
        for held in self._held.values():
            held.is_spent &= size_of_gradients(held.sentinels) != 0
        inputs = [each for call in passes.calls[:1] for each in leaves((call.args, call.kwargs)) if is_plain(each)]
        place, last = users_line(), self._backwards[-1] if self._backwards else None
        self._backwards.append(
            Backward(
                place=place,
                value=float(root.detach().sum()) / self._scale(),
                rounding=max(8 * torch.finfo(root.dtype).eps, 1e-4),
                losses=[*passes.losses.values()],
                is_only_losses=passes.is_only_losses(root),
                batch=digest([*inputs, *(loss.targets for loss in passes.losses.values())]) if inputs else "",
                is_reused=bool(inputs and self._inputs) and inputs[0] is self._inputs[0],
                stored=inputs[0].untyped_storage().nbytes() // max(inputs[0].nbytes, 1) if inputs else 0,
                in_eval_mode=bool(passes.calls) and not any(_trains(call.module) for call in passes.calls),
                wiped_earlier=bool(
                    last and last.place == place and self._size > 0 == size_of_gradients(self._sentinels)
                ),
            )
        )
        self._inputs = inputs[:1]
        for _, clip in self._clips:
            clip.is_in_time = False
        passes.clear()

    def _after_backward(self) -> None:
        self._size, backward, scale = size_of_gradients(self._sentinels), self._backwards[-1], self._scale()
        backward.losses = [loss for loss in backward.losses if loss.weight or loss.share or loss.reduction == "none"]
        for loss in backward.losses:
            loss.weight, loss.share = loss.weight and loss.weight / scale, loss.share / scale

    def _scale(self) -> float:
        return self._scaler.get_scale() if self._scaler else 1.0

    def _scaling(self, scale: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(scale)
        def watched(scaler: torch.GradScaler, *args: Any, **kwargs: Any) -> Any:
            self._scaler = scaler
            return scale(scaler, *args, **kwargs)

        return watched

    def _clipping(self, clip: Callable[..., Any]) -> Callable[..., Any]:
        def note(parameters: list[Tensor], limit: float) -> None:
            is_scaled = self._scale() > 1 and self._size == size_of_gradients(self._sentinels) > 0
            if limit < 1e6:  # a larger one only serves to read the norm
                self._clips.append(({*parameters}, Clip(users_line(), bool(self._backwards), is_scaled)))

        @functools.wraps(clip)
        def watched(parameters: Any, *args: Any, **kwargs: Any) -> Any:
            listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            self._safely(note)(listed, [*args, kwargs.get("max_norm", kwargs.get("clip_value"))][0])
            return clip(listed, *args, **kwargs)

        return watched

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """With a closure, the gradients are there only once that has run."""
        if self._is_paused:
            return None
        self._stepping.append(None)
        closure, note = [*args[1:], kwargs.get("closure")][0], self._safely(self._with_gradients)
        if not callable(closure):
            return note(optimizer)

        def watched() -> Any:
            loss = closure()
            note(optimizer)
            return loss

        return args[:1], kwargs | {"closure": watched}

    def _with_gradients(self, optimizer: Optimizer) -> None:
        if len(self._stepping) > 1 or self._stepping[0] or self.is_done:
            return
        held = self._held.setdefault(optimizer, Held(optimizer, len(self._held)))
        if self._schedulers is None:
            self._schedulers = alive(LRScheduler)
        own, sentinels = {*held.parameters}, held.sentinels
        counts = [getattr(each, "last_epoch", 0) for each in self._schedulers if each.optimizer is optimizer]
        step = Step(
            place=users_line(),
            optimizer=held.number,
            backwards=self._backwards,
            clips=[clip for parameters, clip in self._clips if parameters & own],
            state=State(digest(sentinels), held.moments(), held.rate(), [each.batch for each in self._backwards]),
            is_stale=held.is_spent and bool(self._backwards) and size_of_gradients(sentinels) != 0,
            schedule=sum(counts) if counts else None,
            gradient_norm=held.gradient_norm(),
            evaluations=self._passes.evaluations - held.evaluations,
            drift=held.drift(),
        )
        self._clips = [(parameters, clip) for parameters, clip in self._clips if not parameters & own]
        self._stepping[0] = step, sentinels, [*map(sample, sentinels)]
        self._backwards = []
        self.run.schedulers = sum(each.optimizer in self._held for each in self._schedulers)
        number = 1 + sum(each.optimizer == held.number for each in self.run.steps)
        surroundings.note(self.run, held, number, is_due=number in (1, 5, self.steps))

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if self._stepping and (begun := self._stepping.pop()):
            step, sentinels, before = begun
            step.update, step.rounded_away = movement(sentinels, before)
            held = self._held[optimizer]
            held.is_spent, held.left, held.evaluations = True, [*map(sample, sentinels)], self._passes.evaluations
            self.run.steps.append(step)


def _trains(module: nn.Module) -> bool:
    return any(each.training for each in module.modules())


def _is_half(module: nn.Module) -> bool:
    return next(module.parameters()).dtype in HALVES
