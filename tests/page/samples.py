"""Reports made by hand, so that the views are tested apart from `check`."""

import torch

from transformer_spec.core.causes import FLOAT32, UNCALLABLE, Cause, Place
from transformer_spec.reports.report import Outcome, Report

SCALE = Cause(
    "attention.scale",
    "Scores are divided by {}.",
    "They should be divided by sqrt(64), the head width.",
    "Divide by the root of the head width.",
    ways={"sqrt(512), the model width": []},
)
HOSTILE = "[bold red]\x1b[2J\r\u202e<script>document.title='run'</script><img src=//x.invalid/a>:smile:"
CLAUSES = [
    Outcome("attention.formula", "It is softmax(Q K^T / sqrt(d)) V.", "failed", "the output differs by 0.43"),
    Outcome("mask.padding-is-invisible", "Padding never reaches the output.", "passed"),
    Outcome("positions.formula", "The table is sines and cosines.", "not run", "it needs a sinusoidal table"),
]


def conforming():
    return Report("Attention", "attention", "torch.nn.MultiheadAttention", [], CLAUSES[1:], ["batch first", "8 heads"])


def deviating(severity="fault"):
    places = [Place(f"layers.{i}.attention", __file__, 3) for i in range(6)]
    finding = SCALE.seen("sqrt(512), the model width", "Confirmed: the formula reproduces it.", places, "attention")
    finding.severity, finding.consequences = severity, ["The weights are too flat."]
    expected = torch.sin(torch.arange(7.0)[:, None] / 100 ** torch.linspace(0, 1, 48))
    finding.picture = expected, expected.index_fill(0, torch.tensor([5]), -1.0)
    report = conforming()
    report.findings, report.clauses = [finding, FLOAT32.seen("1e-7")], list(CLAUSES)
    return report


def unchecked():
    clauses = [Outcome(each.id, each.statement, "not run", "it could not be called") for each in CLAUSES]
    return Report("Mystery", findings=[UNCALLABLE.seen("TypeError: no.")], clauses=clauses)


def hostile():
    """With markup of every sort wherever a user's names can reach."""
    finding = SCALE.seen(HOSTILE, HOSTILE, [Place(HOSTILE, HOSTILE, 1)], HOSTILE)
    finding.consequences = [HOSTILE]
    return Report(
        HOSTILE, "attention", HOSTILE, [finding], [Outcome("a.b", "C.", "failed", HOSTILE)], [HOSTILE], [HOSTILE]
    )
