"""cosmic-ray's mutants of one source file."""

import ast
import warnings
from dataclasses import dataclass

from cosmic_ray import plugins
from cosmic_ray.ast import ast_nodes, get_ast
from cosmic_ray.mutating import mutate_code


@dataclass(frozen=True)
class Mutant:
    file: str
    line: int
    change: str  # the mutated line, or for a deleted one "without" and the line
    source: str

    def __str__(self):
        return f"impl/{self.file}:{self.line}: {self.change}"


def inert(source):
    """The spans of messages and of type annotations. A broken annotation would be killed at import, for nothing."""
    for node in ast.walk(ast.parse(source)):
        parts = getattr(node, "annotation", None), getattr(node, "returns", None), getattr(node, "exc", None)
        yield from (((p.lineno, p.col_offset), (p.end_lineno, p.end_col_offset)) for p in parts if p)


def compiles(source):
    try:
        with warnings.catch_warnings(action="ignore", category=SyntaxWarning):
            compile(source, "mutant", "exec")
    except SyntaxError:
        return False
    return True


def mutated_sources(source):
    """Every operator at every place where it applies."""
    spans, nodes = list(inert(source)), list(ast_nodes(get_ast(source)))
    for operator in (each() for each in map(plugins.get_operator, plugins.operator_names()) if not each.arguments()):
        places = [start for node in nodes for start, _ in operator.mutation_positions(node)]
        for occurrence, place in enumerate(places):
            if not any(start <= place < end for start, end in spans):
                yield mutate_code(source, operator, occurrence)


def mutants_of(path, name):
    """The distinct mutants that are valid Python, in the order of their lines."""
    source = path.read_text(encoding="utf-8")
    before, mutants = source.splitlines(), []
    for mutated in filter(compiles, dict.fromkeys(mutated_sources(source))):
        after = mutated.splitlines()
        index = next(index for index, line in enumerate(after) if line != before[index])
        change = after[index] if len(after) == len(before) else f"without {before[index]}"
        mutants.append(Mutant(name, index + 1, " ".join(change.split("  #")[0].split()), mutated))
    return sorted(mutants, key=lambda mutant: mutant.line)
