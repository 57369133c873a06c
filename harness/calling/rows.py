"""Tell a call's layout by its rows: under the right one, they do not meet."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..core.case import Case
from ..core.compare import difference
from ..tracing.borrow import Borrowed
from ..tracing.ops import REFUSALS, Widen

ROUNDING = 1e-7


def keeps_rows_apart(borrowed: Borrowed, call: Callable[[Case], Tensor], case: Case) -> bool:
    """Whether the last row gives the same beside the others as beside copies of itself."""
    outputs = []
    for each in case, case.rows([len(case.x) - 1] * len(case.x)):
        borrowed.reset()
        torch.default_generator.manual_seed(0)
        try:
            with Widen(), torch.no_grad():
                outputs.append(call(each.map_inputs(torch.clone))[-1].nan_to_num())
        except REFUSALS:
            return False
    return difference(outputs[0], outputs[1]) <= ROUNDING
