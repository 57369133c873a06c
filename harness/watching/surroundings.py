"""What stands around a step: the weights that optimizers hold, and the script's own variables and code."""

import ast
import linecache
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from ..core.causes import Place
from ..targets.errors import is_users
from ..targets.notebooks import as_python
from .gradients import Held
from .record import Run, Weight
from .samples import alive, is_plain, users_frames

AVERAGE = re.compile(r"(^|_)(ema|shadow|avg|averaged?)(_|$)", re.IGNORECASE).search
BEST = re.compile(r"(^|_)best(_|$)", re.IGNORECASE).search
NO_SCHEDULER = re.compile(r"opt|scaler|env", re.IGNORECASE).search


def note(run: Run, held: Held, number: int, is_due: bool) -> None:
    """While the gradients of a step are there. What takes time is done only when it `is_due`."""
    run.holds_strangers = all(each.grad is None for each in held.parameters) and (run.holds_strangers or not run.steps)
    if not is_due:
        return
    found = alive(Optimizer, DataLoader)
    groups = (group for each in found if isinstance(each, Optimizer) for group in getattr(each, "param_groups", ()))
    decays = {each: float(group.get("weight_decay") or 0) for group in groups for each in group["params"]}
    trained = [model for model in run.models if not decays.keys().isdisjoint(model.parameters())]
    named = {each: name for model in trained for name, each in model.named_parameters() if is_plain(each)}
    run.weights = [_weight(name, each, decays.get(each)) for each, name in named.items() if each.requires_grad]
    run.weights_step = number
    run.aliases = list(_aliases({each.data_ptr() for each in named if each.requires_grad}))
    run.batches_at_hand = min((_length(each) for each in found if isinstance(each, DataLoader)), default=0)
    if not run.steps and run.schedulers:
        run.steps_its_scheduler = _a_library_trains() or any(map(_steps_a_scheduler, _users_files()))


def _weight(name: str, parameter: Tensor, decay: float | None) -> Weight:
    gradient = parameter.grad
    is_stuck = gradient is not None and is_plain(gradient) and not (parameter.any() or gradient.any())
    return Weight(name, parameter.numel(), parameter.ndim, gradient is not None, is_stuck, decay)


def _length(loader: DataLoader[object]) -> int:
    try:
        return len(loader)
    except TypeError:  # a stream
        return 0


def _aliases(live: set[int]) -> Iterator[tuple[str, Place]]:
    """A best state that is only saved at once may share the weights' memory. One that is loaded later may not."""
    for name, value, file, may_be_best in _variables():
        lines, word = linecache.getlines(file), re.escape(name)
        is_loaded = may_be_best and any(re.search(rf"load_state_dict\(\s*{word}\b", each) for each in lines)
        if not (is_loaded or AVERAGE(name.removeprefix("self."))):
            continue
        held = [*(value.parameters() if isinstance(value, nn.Module) else value.values())]
        addresses = {each.data_ptr() for each in held if isinstance(each, Tensor) and is_plain(each)}
        if live and live <= addresses and len(addresses) < 2 * len(live):
            assigned = (n for n, line in enumerate(lines, 1) if re.match(rf"\s*{word} = (?!None)", line))
            yield name, Place("", file, next(assigned, None))


def _variables() -> Iterator[tuple[str, Any, str, bool]]:
    """The user's modules and mappings, as their code names them, with its file and whether it speaks of a best one."""
    for frame in users_frames():
        for name, value in list(frame.f_locals.items()):
            if isinstance(value, Mapping | nn.Module):
                yield name, value, frame.f_code.co_filename, bool(BEST(name))
            elif (code := getattr(vars(type(value)).get("__init__"), "__code__", None)) and is_users(code.co_filename):
                own = getattr(value, "__dict__", {})
                states = (item for item in own.items() if isinstance(item[1], Mapping))
                yield from ((f"self.{key}", state, code.co_filename, any(map(BEST, own))) for key, state in states)


def _a_library_trains() -> bool:
    """Whether other code than torch's and ours stands between the user's and the step."""
    ours = Path(torch.__file__).parent, Path(__file__).parents[1]
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if is_users(file := frame.f_code.co_filename):
            return False
        if not any(map(Path(file).is_relative_to, ours)):
            return True
    return True


def _users_files() -> set[str]:
    loaded = (vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
    files = {*(each for each in loaded if isinstance(each, str)), *(each.f_code.co_filename for each in users_frames())}
    return {file for file in files | {name for name in linecache.cache if ":cell " in name} if is_users(file)}


def _steps_a_scheduler(file: str) -> bool:
    """It may do so once an epoch, which a few steps never reach."""
    text = "".join(linecache.getlines(file))
    try:
        nodes = ast.walk(ast.parse(as_python(text) if ":cell " in file else text))
    except SyntaxError:
        return True
    owners = (ast.unparse(node.value) for node in nodes if isinstance(node, ast.Attribute) and node.attr == "step")
    return any("sched" in owner.lower() or not NO_SCHEDULER(owner) for owner in owners)
