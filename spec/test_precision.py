"""The other clauses run in float64. This one runs a module as it came."""

from transformer_spec.core.clause import ANY, Broken, Need, NotRun, clause
from transformer_spec.core.subject import Subject
from transformer_spec.laws.precision import own_precision
from transformer_spec.spec.usage.subjects import decoder, translator
from transformer_spec.tracing.borrow import borrow


def in_float32(called):
    def build(shape, sizes, seed):
        convention = called(shape)

        def own_dtype():
            with borrow(convention.function) as borrowed:
                borrowed.randomise(seed)
                return own_precision(borrowed, convention, None, convention.sizes.length)

        return Subject(convention.function, "model", convention, dict(convention.widths), own_dtype=own_dtype)

    return build


SUBJECTS = {"translator-in-float32": in_float32(translator), "modern-in-float32": in_float32(decoder)}


@clause(
    "precision.holds-in-its-own-dtype",
    source="torch.nn",
    why="Float64 hides mixed dtypes, overflows and positions that were rounded.",
    met_in="positions.py:sinusoids",
    kinds=ANY,
    needs=[Need.OWN_DTYPE],
    slow=True,
)
def test_a_module_runs_in_the_dtype_that_it_came_in(subject, case):
    """In its own dtype and with torch's own kernels, a module runs, stays finite, and keeps its positions exact."""
    evidence = subject.own_dtype()
    if evidence.findings:
        raise Broken(*evidence.findings)
    if not evidence.exercised:
        raise NotRun("no such call could be made here")
