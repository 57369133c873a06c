"""What a setting means by what the code does with it, where its name says nothing."""

import ast
from collections.abc import Iterator

from ..loading.signs import callee
from ..meanings import meaning
from .calls import is_module_class, parameters
from .code import Code

TORCH = {  # what these take, in order
    "Embedding": ("vocabulary", "width"),
    "LayerNorm": ("width",),
    "RMSNorm": ("width",),
    "Dropout": ("dropout",),
    "MultiheadAttention": ("width", "heads"),
    "TransformerEncoderLayer": ("width", "heads", "inner"),
    "TransformerDecoderLayer": ("width", "heads", "inner"),
    "range": ("layers",),
}
SURER_FIRST = "heads", "width", "vocabulary", "dropout"


def meanings_by_use(code: Code) -> dict[str, str]:
    """Each name that is passed on to a name with a meaning, or on to one that is, has that meaning."""
    links = [(name, other) for name, other in _links(code) if name and other and name != other]
    found: dict[str, str] = {}
    for _ in range(4):  # the depth to which classes nest
        for name, other in links:
            meant = other.removeprefix(":") if other.startswith(":") else meaning(other) or found.get(other)
            if meant and _rank(meant) < _rank(found.get(name)):
                found[name] = meant
    return found


def _rank(meant: str | None) -> int:
    order = [*SURER_FIRST, meant if meant not in (None, "layers", "edge") else "", "layers", "edge", None]
    return order.index(meant)


def _links(code: Code) -> Iterator[tuple[str, str]]:
    """A name, and another name or a `:meaning` that it is used as."""
    classes = {name: value for _, name, value in code.globals() if is_module_class(value)}
    for node in code.nodes:
        match node:
            case ast.Call():
                own = list(parameters(classes[callee(node)])) if callee(node) in classes else []
                takes = own or [f":{each}" for each in TORCH.get(callee(node), ())]
                yield from zip(map(_give_or_take, node.args), takes, strict=False)
                yield from ((_give_or_take(each.value), each.arg or "") for each in node.keywords)
                if callee(node) == "Linear" and len(node.args) > 1 and setting(node.args[0]) == setting(node.args[1]):
                    yield setting(node.args[0]), ":width"
            case ast.BinOp(left, ast.FloorDiv() | ast.Mod(), right) if setting(left) and setting(right):
                yield setting(left), ":width"
                yield setting(right), ":heads"
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                yield from zip(map(setting, values), map(setting, targets), strict=False)
            case ast.Assign([target], value):
                yield setting(value), setting(target)


def setting(node: ast.AST) -> str:
    """`heads` for `heads`, `config.heads` and `config["heads"]`."""
    match node:
        case ast.Name(name) | ast.Attribute(_, name) | ast.Subscript(_, ast.Constant(str(name))):
            return name
    return ""


def _give_or_take(node: ast.AST) -> str:
    """Also for `words + 1`."""
    match node:
        case ast.BinOp(left, ast.Add(), ast.Constant()):
            return setting(left)
    return setting(node)
