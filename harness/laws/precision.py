"""Run a module once in the dtype that it came in. Float64 hides mixed dtypes, overflows and rounded positions."""

import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..calling.convention import Convention
from ..core.case import SITES, Case, future
from ..core.causes import Cause, Finding
from ..core.compare import difference
from ..core.evidence import Evidence
from ..core.needs import Need
from ..core.oracle import twin
from ..core.subject import Subject
from ..tracing.borrow import HALVES, Borrowed
from ..tracing.ops import HARNESS, REFUSALS, Widen, describe, place_of
from ..tracing.standins import standing_in
from .angles import Angles, rounded_positions
from .own_dtype import dtype_name, run_as_it_came, run_plainly

RAISES = Cause(
    "precision.raises",
    "It raises in {its own dtype}, though it runs in float64.",
    "It should run in the dtype that its weights are in.",
    "Give tensors that it makes or keeps the dtype of its input, and fill masks with `torch.finfo(dtype).min`.",
)
NOT_FINITE = Cause(
    "precision.not-finite",
    "Its output is not finite in {its own dtype}, though it is in float64.",
    "It should stay within the range of the dtype that its weights are in.",
    "Compute norms and scores in float32, and fill masks with `torch.finfo(dtype).min`.",
)
REFUSED = Cause(
    "precision.flex-refused",
    "torch's own `flex_attention` refuses its call.",
    "It should run on the kernel that it names.",
    "Give the block mask the sizes of the queries and keys, and write `score_mod` without branches on values.",
)
# How torch says that a kernel or a device is missing here.
LACKING = re.compile(
    r"not implemented for|unsupported dtype|multiple of 16 bytes"
    r"|(?<!mixed dtype \()\b(cpu|cuda|mps|xpu|mkldnn|onednn)\b",
    re.I,
).search


@dataclass(frozen=True)
class Pass:
    case: Case
    exact: Tensor  # the output in float64
    angles: Angles
    result: Tensor | BaseException


def own_precision(borrowed: Borrowed, convention: Convention, layers: Subject | None, longest: int) -> Evidence:
    """`layers` is the attention, layer or stacks, if they were read. `longest` is a length that the module accepts."""
    name = dtype_name(borrowed.dtype)
    with standing_in() as calls:
        passes = [each for case in _cases(convention) if (each := _run(borrowed, convention, case))]
    findings = [*_refused_by_flex(borrowed, convention)] if calls["flex_attention"] else []
    not_exercised = [] if passes else [f"a call in {name}"]
    errors = []
    for each in passes:
        call = "on a padded batch" if each.case.padding else "on an ordinary call"
        if isinstance(each.result, Tensor):
            errors.append(_error(each.result, each.exact, each.case))
            if errors[-1] == torch.inf:
                findings.append(NOT_FINITE.seen(name, f"Observed {call}, with random weights of about unit gain."))
        elif _is_our_lack(each.result, each.angles):
            not_exercised.append(f"a call in {name}, which cannot be made here ({describe(each.result)})")
        else:
            findings.append(RAISES.seen(name, f"Observed {call}: {describe(each.result)}", [place_of(each.result)]))
    try:
        findings += rounded_positions(borrowed, convention, passes[0].angles, longest) if passes else ()
    except REFUSALS as error:
        not_exercised.append(f"positions in {name} at length {longest} ({describe(error)})")
    is_measured = borrowed.dtype in HALVES and errors and max(errors) < torch.inf
    phrases = (_loss(max(errors), borrowed.dtype, layers),) if is_measured else ()
    borrowed.reset()
    return Evidence(tuple(findings), phrases, tuple(dict.fromkeys(not_exercised)), (name,) if errors else ())


def _refused_by_flex(borrowed: Borrowed, convention: Convention) -> Iterator[Finding]:
    try:
        run_plainly(borrowed, convention, convention.case())
    except REFUSALS as error:
        if not (isinstance(error, NotImplementedError) or LACKING(str(error).partition("\n")[0])):
            yield REFUSED.seen("", f"Observed on an ordinary call: {describe(error)}", [place_of(error)])


def _cases(convention: Convention) -> list[Case]:
    """Without masks and, if it takes any, with the most ordinary ones: a padded last position, and a hidden future."""
    case, channels = convention.case(), convention.channels.values()
    if not (channels or convention.pad_ids):
        return [case]
    sizes = case.sizes
    padding = {stream: torch.zeros(x.shape[:2], dtype=torch.bool) for stream, x in case.inputs.items()}
    for mask in padding.values():
        mask[-1, -1] = mask.shape[1] > 1
    pairs = {each.site: future(*map(sizes.of, SITES[each.site])) for each in channels if each.pairs}
    return [case, case.with_masks(padding, pairs)]


def _run(borrowed: Borrowed, convention: Convention, case: Case) -> Pass | None:
    """None if float64 fails too. Weights of several dtypes leave open which one the inputs should have."""
    borrowed.reset()
    try:
        with Widen(), torch.no_grad():
            exact = convention(case)
    except REFUSALS:
        return None
    failures = []
    for dtype in dict.fromkeys([borrowed.dtype, *(borrowed.dtypes[each] for each in borrowed.parameters)]):
        angles = Angles(borrowed.paths)
        try:
            return Pass(case, exact, angles, run_as_it_came(borrowed, convention, case, dtype, angles))
        except REFUSALS as error:
            failures.append(Pass(case, exact, angles, error))
    return failures[0]


def _is_our_lack(error: BaseException, angles: Angles) -> bool:
    """A missing kernel, an autocast for another device, a float64 tensor of our making, or an error in our code."""
    is_missing = isinstance(error, NotImplementedError) or bool(LACKING(str(error)))
    is_ours = error is not angles.refusal and traceback.extract_tb(error.__traceback__)[-1].filename.startswith(HARNESS)
    return is_missing or angles.failed_in_autocast or angles.met_leftover or is_ours


def _error(output: Tensor, exact: Tensor, case: Case) -> float:
    """At real positions, and where the dtype can hold the exact value."""
    if output.shape != exact.shape:  # it depends on the values, so entries cannot be paired
        return 0.0 if output.isfinite().all() or not exact.isfinite().all() else torch.inf
    counts = exact.abs() < torch.finfo(output.dtype).max
    if "x" in case.padding and exact.shape[:2] == case.x.shape[:2]:
        counts[case.padding["x"]] = False
    return difference(output[counts], exact[counts])


def _loss(error: float, dtype: torch.dtype, layers: Subject | None) -> str:
    phrase = f"in {dtype_name(dtype)} it is off by {error:.1e} of its largest output"
    if layers is None or Need.TORCH not in layers.offers:
        return phrase
    reference, case = twin(layers, share=True), layers.case(masked=False)
    with torch.no_grad():
        exact = reference(case)
        reference.module.to(dtype)
        return f"{phrase}, torch's own layers by {difference(reference(case.to(dtype)), exact):.1e}"
