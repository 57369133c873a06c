"""Tell a module that raises by its own mistake from one that was called wrongly, or that refuses on purpose."""

import dis
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from traceback import walk_tb
from types import ModuleType

import torch
from torch import Tensor, nn

from ..calling.convention import Convention
from ..core.case import Case, Condition, Sizes
from ..core.causes import Cause, Finding
from ..tracing.borrow import Borrowed
from ..tracing.graph import Node, ancestors
from ..tracing.ops import PRODUCTS, REFUSALS, Widen, describe, leaves, place_of
from ..tracing.trace import Call, Recorder
from .parts.projection import is_weighted
from .wiring.reading import Reading

RAISES = Cause(
    "call.raises",
    "It raises an error on an ordinary input: {a mistake in its own code}",
    "It should run on any batch and length that it is built for.",
    "Mend the line that raises.",
    explains=("unchecked.uncallable", "unchecked.unreadable", "unchecked.mask", "unchecked.crash"),
)
WRONG_CALL = re.compile(
    r"missing \d+ required|unexpected keyword|positional arguments? but|not callable|invalid combination"
)
NO_FORWARD = 'is missing the required "forward"'  # torch's words


def seen_at(sizes: Sizes, finding: Finding) -> Finding:
    return replace(finding, condition=Condition("At other sizes", sizes))


def failure(borrowed: Borrowed, call: Call, case: Case, fresh: bool = True) -> tuple[BaseException, Node | None] | None:
    """What a call raises, and the torch call that raised it, if one did."""
    recorder = Recorder(borrowed.paths)
    if fresh:
        borrowed.reset()
    try:
        recorder.run(call, case)
    except REFUSALS as error:
        return error, recorder.failing
    return None


def own_mistake(
    borrowed: Borrowed, convention: Convention, case: Case, call: Call | None = None, fresh: bool = True
) -> Iterator[Finding]:
    """An error that no other arguments could have prevented, and that happens without the harness's tracing too."""
    call = call or convention
    if (failed := failure(borrowed, call, case, fresh)) is None:
        return
    error, node = failed
    guessed = any(parameter.kind is parameter.POSITIONAL_ONLY for parameter in convention.parameters.values())
    is_own = _is_misspelt(error, guessed) or (node is not None and _is_refused(node, convention))
    if is_own and place_of(error).file and _raises_untraced(call, case, error):
        shapes = " and ".join(str(list(x.shape)) for x in case.inputs.values())
        yield seen_at(case.sizes, RAISES.seen(describe(error), f"Observed on {shapes}.", [place_of(error)]))


def refuses_every_mask(
    borrowed: Borrowed, reading: Reading, refused: Sequence[tuple[Convention, Case, BaseException]]
) -> list[Finding]:
    """A mask's branch is broken if some encoding gets as far as a mistake that is not about the mask."""
    misspelt = [(convention, case) for convention, case, error in refused if _is_misspelt(error, False)]
    return [
        each
        for convention, case in misspelt[:1]
        for each in own_mistake(borrowed, convention, case, reading.body(convention))
    ]


def is_deliberate(error: BaseException) -> bool:
    """Whether the module's own `raise` or `assert` states a limit."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or last.tb_frame.f_code.co_filename != place_of(error).file:
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def _is_misspelt(error: BaseException, guessed: bool) -> bool:
    if isinstance(error, AttributeError):
        return _lacks_for_good(error)
    if isinstance(error, TypeError):
        return bool(WRONG_CALL.search(str(error))) and "NoneType" not in str(error) and not guessed
    return type(error) is NameError or (type(error) is NotImplementedError and NO_FORWARD in str(error))


def _lacks_for_good(error: AttributeError) -> bool:
    """As opposed to an attribute that a set-up call creates, or that an argument of another type would have."""
    if isinstance(error.obj, nn.Module):
        methods = [
            each for kind in type(error.obj).__mro__ for each in vars(kind).values() if hasattr(each, "__code__")
        ]
        stored = (step.argval for each in methods for step in dis.get_instructions(each) if step.opname == "STORE_ATTR")
        named = (constant for each in methods for constant in each.__code__.co_consts)
        return error.name not in {*stored, *(each for each in named if isinstance(each, str))}
    if isinstance(error.obj, Tensor):
        frames = [frame for frame, _ in walk_tb(error.__traceback__) if frame.f_code.co_name == "invoke_users_code"]
        passed = [each for frame in frames for each in leaves([frame.f_locals["args"], frame.f_locals["kwargs"]])]
        return all(each is not error.obj for each in passed)
    return isinstance(error.obj, ModuleType)


def _is_refused(node: Node, convention: Convention) -> bool:
    """Old code makes masks of bytes, which torch no longer takes and the harness never passes."""
    has_bytes = node.op == "masked_fill" and any(each.value.dtype == torch.uint8 for each in node.parents)
    return has_bytes or (len(convention.widths) < 3 and _is_misshapen(node))


def _is_misshapen(node: Node) -> bool:
    """Whether both operands of a product that fails were projected, so that the inputs had the right width."""
    projected = [any(map(is_weighted, ancestors([each]))) for each in node.sources]
    one_stream = len(frozenset().union(*(each.streams for each in node.sources))) == 1
    return node.op in PRODUCTS and len(projected) == 2 and all(projected) and one_stream


def _raises_untraced(call: Call, case: Case, error: BaseException) -> bool:
    try:
        with Widen(), torch.no_grad():
            call(case)
    except REFUSALS as again:
        return type(again) is type(error) and place_of(again) == place_of(error)
    return False
