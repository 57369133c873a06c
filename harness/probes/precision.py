"""Run a module once in the dtype that it came in."""

from ..calling.convention import Convention
from ..core.evidence import Evidence
from ..core.subject import Subject
from ..tracing.borrow import Borrowed


def own_precision(borrowed: Borrowed, convention: Convention, layers: Subject | None, longest: int) -> Evidence:
    """`layers` is the attention, layer or stacks, if they were read. `longest` is a length that the module accepts."""
    return Evidence()
