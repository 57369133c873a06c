"""What a definition looks like before it is run."""

import ast
import re

from .statements import Statement, own_scope

PART = re.compile(
    r"attention|attn|sdpa|mask|rot(ary|ate)|rope|posit|pos_?e|sinus|(layer|rms)_?norm|^norm$|feed_?forward|ffn",
    re.IGNORECASE,
)
CHORE = re.compile(r"^(_|test|plot|show|draw|vis|display|print|example|demo|bench|run|check|train|load|save|main)")
CHORE_WORD = re.compile(r"plot|visuali[sz]|_test|_maps?$|_example|_demo|loss|accuracy|token", re.IGNORECASE)
LOADS = re.compile(r"load(_\w+)?|from_(pretrained|checkpoint)|safe_open", re.IGNORECASE)
QUERY, KEY = re.compile(r"q|quer(y|ies)", re.IGNORECASE), re.compile(r"k|keys?", re.IGNORECASE)


def definitions(statements: list[Statement]) -> dict[str, ast.ClassDef | ast.FunctionDef]:
    """The last of each name, also from inside an `if` or a `try`."""
    nodes = (node for each in statements for node in own_scope(each.node))
    return {node.name: node for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef)}


def looks_like_a_module(node: ast.AST) -> bool:
    if not isinstance(node, ast.ClassDef):
        return False
    has_forward = any(getattr(each, "name", "") == "forward" for each in node.body)
    return has_forward or any(re.search(r"\bnn\.|\bModule$", ast.unparse(base)) for base in node.bases)


def looks_like_a_part(node: ast.AST) -> bool:
    """A function such as `attention(q, k, v)` or `causal_mask(size)`, and not one that plots or tests such a thing."""
    if not isinstance(node, ast.FunctionDef) or CHORE.match(node.name) or CHORE_WORD.search(node.name):
        return False
    names = [argument.arg for argument in node.args.args]
    attends = any(map(QUERY.fullmatch, names)) and any(map(KEY.fullmatch, names))
    return bool(names and returned(node) and (attends or PART.search(node.name)))


def is_a_loader(function: ast.FunctionDef) -> bool:
    """It always reads stored weights, which no guessed argument can stand for. `if pretrained:` makes no loader."""
    statements = (each for each in function.body if not isinstance(each, ast.If))
    calls = (node for each in statements for node in own_scope(each) if isinstance(node, ast.Call))
    return any(map(LOADS.fullmatch, [function.name, *map(callee, calls)]))


def is_unfinished(node: ast.AST) -> bool:
    """A function as a starter file leaves it."""
    if not isinstance(node, ast.FunctionDef):
        return False
    code = [each for each in node.body if not (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))]
    gives_up = any(isinstance(each, ast.Raise) and "NotImplemented" in ast.unparse(each) for each in code)
    return gives_up or all(isinstance(each, ast.Pass) for each in code)


def returned(function: ast.FunctionDef) -> list[ast.expr]:
    """What it returns and, where that is a name, what it assigns to the name."""
    nodes = [node for statement in function.body for node in own_scope(statement)]
    values = [node.value for node in nodes if isinstance(node, ast.Return) and node.value]
    names = {node.id for value in values if isinstance(node := unmoved(value), ast.Name)}
    given = [value for node in nodes for name in sorted(names) if (value := assigned(node, name))]
    return [unmoved(value) for value in values + given]


def builds(function: ast.AST) -> list[ast.Call]:
    """The calls whose result a function returns."""
    values = returned(function) if isinstance(function, ast.FunctionDef) else []
    return [value for value in values if isinstance(value, ast.Call)]


def callee(node: ast.Call) -> str:
    return getattr(node.func, "attr", None) or getattr(node.func, "id", "")


def unmoved(node: ast.expr) -> ast.expr:
    """`Model(...)` for `Model(...).to(device)`."""
    moves = "to", "cpu", "eval", "train", "float", "double", "half", "bfloat16"
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in moves:
        node = node.func.value
    return node


def assigned(node: ast.AST, name: str) -> ast.expr | None:
    match node:
        case ast.Assign([ast.Name(target)], value) | ast.AnnAssign(ast.Name(target), _, value) if target == name:
            return value
    return None
