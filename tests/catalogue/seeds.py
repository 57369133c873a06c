"""Look for false alarms: every clause on subjects, on correct code, under fresh weights, inputs and sizes."""

import random

from catalogue.running import clauses, kinds_of
from transformer_spec.core.case import SIDES, Sizes
from transformer_spec.spec.subjects import PATHS, Shape, build


def false_alarms(seed, rewrites):
    """How many clauses ran, and what each one that failed said. Slow ones keep the default sizes, as in pytest."""
    draw = random.Random(seed).randint
    heads = draw(1, 4)
    shape = Shape(heads, draw(-(-4 // heads), 7), draw(6, 20), draw(1, 3))
    sizes, sides = Sizes(draw(1, 4), draw(1, 6), draw(1, 7)), tuple(SIDES[draw(0, 2)] for _ in range(draw(1, 3)))
    path = list(PATHS)[seed % len(PATHS)]
    runs, alarms = 0, []
    for clause in clauses().values():
        subjects = {f"impl{path}, {kind}": (kind, PATHS[path]) for kind in kinds_of(clause)}
        for entry in (entry for entry in rewrites if entry.kind in kinds_of(clause)):
            subjects[entry.name] = entry.kind, {"package": entry.package, "roles": entry.roles}
        for name, (kind, options) in subjects.items():
            subject = build(kind, *((None, None) if clause.slow else (shape, sizes)), seed, **options)
            if not clause.slow:
                subject.sides = tuple(side for side in sides if side in subject.sides) or subject.sides
            runs += 1
            try:
                clause.function(subject, subject.case(seed))
            except Exception as error:
                alarms.append(f"seed {seed}, {name}, {shape}, {sizes}: {clause.id}: {error!r}")
    return runs, alarms
