"""Check one built module, and give its report as data."""

import traceback
import warnings
from typing import Any

from .. import runner
from ..reports.data import Data, failure
from .errors import describe


def report_on(module: Any, name: str, hints: Data) -> Data:
    try:
        with warnings.catch_warnings(action="ignore"):  # the report has them
            return runner.check(module, **hints).to_dict(pictures=True)
    except (TypeError, ValueError) as error:  # a hint that does not fit this module
        return failure(name, str(error))
    except BaseException as error:
        traceback.print_exc()
        return failure(name, f"The check stopped with {describe(error)}")
