"""Find a module's cache, generation loop and loss, and hold each to its own full pass."""

from ..calling.convention import Convention
from ..calling.hints import Hints
from ..core.evidence import Evidence
from ..core.usage import Usage
from ..tracing.borrow import Borrowed


def prepared(borrowed: Borrowed, hints: Hints) -> Hints:
    """Hints under which a module that needs a set-up call or a cache can make a full pass."""
    return hints


def examine_usage(borrowed: Borrowed, convention: Convention, hints: Hints) -> tuple[Usage, Evidence]:
    return Usage(), Evidence()
