"""The views of a report: text, JSON, the notebook's table and the page."""

import base64
import io
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from IPython.core.compilerop import CachingCompiler
from matplotlib.image import imread
from page import samples
from page.samples import conforming, deviating, hostile, unchecked

import transformer_spec
from transformer_spec.core.causes import Place
from transformer_spec.reports import terminal
from transformer_spec.reports.heatmap import BLACK, BLUE, RED, WHITE, heat_maps
from transformer_spec.reports.report import Report


def test_one_cause_reads_as_a_short_message(monkeypatch):
    monkeypatch.chdir(Path(samples.__file__).parent)
    assert str(deviating()).split("\n") == [
        "Attention deviates from torch.nn.MultiheadAttention (1 cause, 1 of 2 clauses fails)",
        "",
        "  attention.scale     Scores are divided by sqrt(512), the model width.",
        "                      They should be divided by sqrt(64), the head width.",
        "                      Confirmed: the formula reproduces it.",
        "                      As a result: The weights are too flat.",
        "                      Fix: Divide by the root of the head width.",
        "                      At samples.py:3, in layers.0.attention and 5 more",
        "                          import torch",
        "",
        "  Notes        precision.float32: A constant is rounded to float32, so results agree to 1e-7 rather than to 1e-10.",  # noqa: E501
        "",
        "  Read as: batch first; 8 heads",
        "  Failing: attention.formula",
    ]


@pytest.mark.parametrize(
    ("report", "title"),
    [
        (conforming(), "Attention conforms to torch.nn.MultiheadAttention (1 clause passes)"),
        (deviating("variant"), "Attention is a variant of torch.nn.MultiheadAttention (1 of 2 clauses fails)"),
        (unchecked(), "Mystery is unchecked (no clause ran)"),
    ],
)
def test_the_title_counts_only_what_ran(report, title):
    assert repr(report).split("\n")[0] == title


def test_an_unchecked_report_says_which_hint_would_help():
    assert "example=(args, kwargs)" in str(unchecked())


@pytest.mark.parametrize("width", [36, 60, 80])
def test_text_is_wrapped_and_nothing_is_cut(width, monkeypatch):
    monkeypatch.chdir(Path(samples.__file__).parent)
    text = terminal.report(deviating().to_dict(), width).plain
    assert all(len(line) <= width and line == line.rstrip() for line in text.split("\n")[1:])
    assert text.split() == str(deviating()).split()


def test_the_reading_breaks_between_phrases():
    report = conforming()
    report.reading.append("q = w_q, k = w_k")
    assert "8 heads;\n           q = w_q, k = w_k" in terminal.report(report.to_dict(), 40).plain


def test_verbose_shows_what_the_short_form_counts():
    report = deviating()
    report.findings[0].places += [Place("norm"), Place("", "gone.py", 9), Place()]
    short, long = (terminal.report(report.to_dict(), verbose=verbose).plain for verbose in (False, True))
    assert "At norm\n" in short and "And at 1 more." in short
    for text in (
        "gone.py:9",
        "layers.5.attention",
        "This is harmless.",
        "positions.formula: it needs a sinusoidal table",
    ):
        assert text in long and text not in short


def test_only_an_accepted_report_passes_an_assertion():
    for report in conforming(), deviating("variant"):
        assert report and report.assert_conforms() is None
    for report in deviating(), unchecked(), Report("Empty"):
        assert not report
        with pytest.raises(AssertionError) as caught:
            report.assert_conforms()
        assert str(caught.value) == str(report)


def test_the_json_has_the_documented_shape():
    data = deviating().to_dict()
    assert json.loads(json.dumps(data, allow_nan=False)) == data
    assert (data["version"], data["verdict"]) == (1, "deviates")
    finding = data["findings"][0]
    manual = (Path(__file__).parents[2] / "docs/reports.md").read_text(encoding="utf-8")
    assert [
        key for key in (*data, *finding, *finding["places"][0], *data["clauses"][0]) if f"`{key}`" not in manual
    ] == []
    assert "picture" not in finding
    assert len(deviating().to_dict(pictures=True)["findings"][0]["picture"]["actual"]) == 7


def test_a_users_names_stay_text():
    report = hostile()
    assert str(report).count("[bold red]\\x1b[2J\\r\\u202e<script>") == 9
    for text in str(report), report.html(), report._repr_html_():
        assert not set(text) & set("\x1b\r\u202e")
    for text in report.html(), report._repr_html_():
        assert "&lt;script&gt;" in text and "<script" not in text and "<img src=//" not in text


def test_a_notebook_gets_a_table_whose_styles_stay_inside_it():
    fragment = deviating()._repr_html_()
    assert "<table>" in fragment and "<body" not in fragment and fragment in deviating().html()
    assert all(".transformer-spec" in rule for rule in re.findall(r".*\{.*", fragment.split("</style>")[0]))


def test_in_a_running_notebook_a_finding_names_the_cell(monkeypatch):
    shell = SimpleNamespace(compile=CachingCompiler())
    monkeypatch.setattr("IPython.get_ipython", lambda: shell)
    report = deviating()
    report.findings[0].places = [Place("", shell.compile.cache("a = 1\nscores = q @ k", 7), 2)]
    for text in repr(report), report._repr_html_():
        assert "At Cell In[7]:2" in text and "scores = q @ k" in text


def test_the_page_refers_to_nothing_outside_itself():
    sources = re.findall(r'(?:src|href)="([^"]*)', deviating().html())
    assert len(sources) == 3 and all(source.startswith("data:image/png") for source in sources)


def pixels(heat_map):
    image = imread(io.BytesIO(base64.b64decode(heat_map.source.split(",")[1])))
    return [[tuple(round(255 * channel) for channel in pixel) for pixel in row] for row in image.tolist()]


def test_heat_maps_draw_the_numbers():
    expected, actual, difference = heat_maps({"expected": [[2, 0], [-2, 0]], "actual": [[2, 0.5], [-2, torch.nan]]})
    assert pixels(expected) == [[RED, WHITE], [BLUE, WHITE]]
    assert pixels(difference) == [[WHITE, RED], [WHITE, BLACK]]
    assert (expected.limit, actual.limit, difference.limit) == (2, 2, 0.5)


def test_pictures_of_different_shapes_have_no_difference():
    maps = heat_maps({"expected": [[0, 0]], "actual": [[0], [0]]})
    assert [pixels(each) for each in maps] == [[[WHITE, WHITE]], [[WHITE], [WHITE]]]


def test_the_package_exports_its_public_names():
    assert transformer_spec.Report is Report
    assert all(callable(getattr(transformer_spec, name)) for name in transformer_spec.__all__)
    assert set(transformer_spec.__all__) <= set(dir(transformer_spec))
    assert not hasattr(transformer_spec, "cheque")
