"""What was seen of a training run. The clauses of `spec/training/` read nothing else."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import Tensor, nn

from ..core.causes import Place


@dataclass
class Lookup:
    """One call of an embedding."""

    ids: Tensor  # [row, position] or the reverse, on the CPU
    words: int  # in the table
    number: int  # among the lookups of its pass


@dataclass
class Loss:
    """One call of `cross_entropy` or `nll_loss`."""

    place: Place
    targets: Tensor  # on the CPU
    counted: Tensor  # flat: True where a target takes part
    classes: int
    reduction: str
    value: float
    given: str  # what it was given in place of what it expects, if anything
    lookups: list[Lookup]  # since the last backward pass
    weight: float | None = None  # of each counted target in the backward pass, if they all weigh the same
    share: float = 0.0  # of the value that the backward pass started from

    @property
    def count(self) -> int:
        return int(self.counted.sum())


@dataclass
class Backward:
    """One micro-batch."""

    place: Place
    value: float  # unscaled
    rounding: float  # to which that is known
    losses: list[Loss]
    is_only_losses: bool  # whether every term with a gradient is one of those
    batch: str  # a digest of its inputs
    is_reused: bool  # whether those are the very tensors of the last one
    stored: int  # how many such batches the memory behind its input holds
    in_eval_mode: bool
    wiped_earlier: bool  # whether the gradient of the last one was cleared before any step had used it


@dataclass
class Clip:
    place: Place
    is_in_time: bool  # whether it came between the backward pass and the step
    is_scaled: bool  # whether the gradients still had a GradScaler's factor


@dataclass
class State:
    """What a resumed run must share with one that went on. The texts are digests."""

    weights: str
    moments: str
    rate: float
    batches: list[str]


@dataclass
class Step:
    """One step of one optimizer."""

    place: Place
    optimizer: int  # numbered as they first step
    backwards: list[Backward]  # since the last step of any optimizer
    clips: list[Clip]
    state: State
    is_stale: bool  # whether its gradient holds some that an earlier step has used
    schedule: int | None  # how often its scheduler had been stepped
    gradient_norm: float
    evaluations: int  # passes in eval mode and without gradients since the last step
    drift: float  # how far the weights have moved since that step ended, relative to their size
    update: float = 0.0  # relative to the weights, on a sample
    rounded_away: float = 0.0  # the share of half-precision weights with a gradient that did not move

    @property
    def losses(self) -> list[Loss]:
        return [loss for backward in self.backwards for loss in backward.losses]


@dataclass
class Validation:
    """A loss that was computed without gradients."""

    place: Place
    drops: bool
    given: str  # as for a `Loss`


@dataclass(frozen=True)
class Weight:
    name: str
    size: int
    axes: int
    has_gradient: bool
    is_stuck_at_zero: bool  # both it and its gradient
    decay: float | None  # None if no optimizer holds it


Replay = Callable[[int, Tensor | None], Tensor]  # the logits, with noise on one lookup where the mask is True


@dataclass
class Run:
    steps: list[Step] = field(default_factory=list)
    validations: list[Validation] = field(default_factory=list)
    models: list[nn.Module] = field(default_factory=list)  # those that were called, and are part of no other
    weights: list[Weight] = field(default_factory=list)  # as they were at the latest look
    weights_step: int = 0  # the number of that step
    holds_strangers: bool = False  # whether an optimizer's parameters all went without a gradient
    aliases: list[tuple[str, Place]] = field(default_factory=list)  # named as copies of the weights, and not copies
    steps_its_scheduler: bool = True  # as far as its code shows
    schedulers: int = 0  # of the optimizers that stepped
    casts: bool = False  # whether its passes compute in half precision
    checkpoints: bool = False  # whether a backward pass ran a module again
    batches_at_hand: int = 0  # in the shortest data loader
    replay: Replay | None = None  # of the first micro-batch
    own_call: tuple[nn.Module, tuple[object, ...], dict[str, object]] | None = None
    ranks: list[list[State]] = field(default_factory=list)
    before_resuming: list[State] = field(default_factory=list)  # of the run whose checkpoint this one began from

    @property
    def backwards(self) -> list[Backward]:
        return [backward for step in self.steps for backward in step.backwards]

    @property
    def losses(self) -> list[Loss]:
        return [loss for step in self.steps for loss in step.losses]

    @property
    def by_optimizer(self) -> list[list[Step]]:
        numbers = dict.fromkeys(step.optimizer for step in self.steps)
        return [[step for step in self.steps if step.optimizer == number] for number in numbers]
