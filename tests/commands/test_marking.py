"""`--like`, `--csv` and `--feedback`."""

import csv
import zipfile
from pathlib import Path

import pytest
from commands.support import HEAD, invoke, module, reports

from transformer_spec.reports.sheet import page_names

DESIGN = {"layout": "batch first", "heads": "4", "padding mask": "True = blocked"}


def work(takes="x, mask=None", built="d_model, heads", name="Attention", design=DESIGN, sample="conforming"):
    lines = f"def forward(self, {takes}): pass", f"design, sample = {design}, {sample!r}"
    return HEAD + module(name, built, "pass", *lines) + module("Block", "d_model", f"self.a = {name}(d_model, 4)")


def differences(write, submission, *flags, solution=None):
    like = reports(write("work.py", submission), "--like", write("solution.py", solution or work()), *flags)[-1]
    assert like["reference"] == "solution.py"
    return like["verdict"], [finding["id"] for finding in like["findings"]]


@pytest.mark.parametrize(
    ("submission", "verdict", "ids"),
    [
        (work(), "conforms", []),
        (work() + "Attention(8, 2)", "conforms", []),
        (work(takes="x, mask=None, cache=None", built="d_model=512, heads=8"), "conforms", []),
        (work(design=DESIGN | {"self-attention mask": "additive"}), "conforms", []),
        (work(takes="*args"), "conforms", []),
        (work(takes="inputs, mask=None"), "conforms", ["like.renamed"]),
        (work(name="MultiHeadAttention"), "conforms", ["like.renamed"]),
        (work(takes="x"), "deviates", ["like.call"]),
        (work(takes="x, mask"), "deviates", ["like.call"]),
        (work(takes="x, *, mask=None"), "deviates", ["like.call"]),
        (work(takes="x, cache=None, mask=None"), "deviates", ["like.call"]),
        (work(built="heads, d_model"), "deviates", ["like.call"]),
        (work(design=DESIGN | {"padding mask": "True = attend"}), "deviates", ["like.design"]),
        (work(design=DESIGN | {"heads": "1"}), "deviates", ["like.design"]),
        (work(design={"layout": "batch first", "heads": "4"}), "deviates", ["like.design"]),
        (work(design={"layout": "batch first"}, sample="deviating"), "conforms", []),
        (work(design=DESIGN | {"computed by": "torch.nn.MultiheadAttention"}), "deviates", ["like.borrowed"]),
        (work().partition("class Block")[0], "deviates", ["like.missing"]),
        ("", "deviates", ["like.missing"]),
    ],
    ids=lambda value: value if len(value) < 12 and isinstance(value, str) else "",
)
def test_each_difference_from_the_solution_is_a_finding(write, checked, submission, verdict, ids):
    assert differences(write, submission) == (verdict, ids)


def test_a_difference_can_be_allowed_and_a_private_helper_is_not_required(write, checked):
    solution = work() + module("_OwnAttention")
    assert differences(write, work(takes="x"), "--allow", "like.call", solution=solution) == ("variant", ["like.call"])


def test_what_follows_from_the_sizes_is_compared_only_at_the_same_sizes(write, checked):
    write("work.py", work(design=DESIGN | {"heads": "2"}))
    assert invoke("check", "work.py:Attention(8, 2)", "--like", f"{write('s.py', work())}:Attention").exit_code == 0


def test_faulty_work_is_not_said_to_conform_to_the_solution(write, checked):
    result = invoke("check", write("work.py", work(sample="deviating")), "--like", write("solution.py", work()))
    assert result.exit_code == 1 and "solution.py" not in result.stdout


def test_a_design_that_was_not_read_is_not_passed(write, checked):
    found = reports(write("work.py", work(sample="unchecked")), "--like", write("solution.py", work()))
    assert {each["id"]: each["status"] for each in found[-1]["clauses"]}["like.design"] == "not run"
    assert invoke("check", "work.py", "--like", "solution.py").exit_code == 2


@pytest.mark.parametrize(
    ("solution", "said"), [(work(sample="deviating"), "deviates (attention.scale)"), ("", "defines no nn.Module")]
)
def test_an_unsound_solution_marks_nobody(write, checked, solution, said):
    result = invoke("check", write("work.py", work()), "--like", write("solution.py", solution))
    assert (result.exit_code, result.stdout) == (2, "") and said in result.stderr


def test_a_class_gets_a_row_and_a_page_each(write, checked):
    write("class/solution.py", work())
    write("class/=1+1.py", work(sample="deviating"))
    write("class/broken.py", "(")
    write("class/essay.pdf", "")
    write("class/王/attention.py", work().partition("class Block")[0])
    write(
        "class/王/block.py", f"{HEAD}from attention import Attention\nclass Block{work().partition('class Block')[2]}"
    )
    flags = "--like", "class/solution.py", "--csv", "marks.csv", "--feedback", "class/pages", "--html", "all.html"
    result = invoke("check", "class", *flags)
    assert "4 submissions (deviates: 1, unchecked: 2, conforms: 1)" in result.stdout
    with open("marks.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [(Path(row["submission"]).name, row["verdict"], row["causes"]) for row in rows] == [
        ("=1+1.py", "deviates", "attention.scale"),
        ("broken.py", "unchecked", ""),
        ("essay.pdf", "unchecked", ""),
        ("王", "conforms", ""),
    ]
    assert rows[1]["first finding"].startswith("SyntaxError") and rows[3]["modules"] == "Block Attention"
    pages = [Path(row["feedback"]).read_text(encoding="utf-8") for row in rows]
    assert ["Divide by the root" in page for page in pages] == [True, False, False, False] and "broken" not in pages[0]
    assert "4 submissions" in Path("all.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["=a.py", "+a.py", "@a.py", " =a.py", "\t=a.py", "b;=a.py"])
def test_no_cell_is_a_formula(write, checked, name):
    invoke("check", name, "--csv", "marks.csv")
    text = Path("marks.csv").read_text(encoding="utf-8-sig")
    cells = [cell for mark in ",;" for row in csv.reader(text.splitlines(), delimiter=mark) for cell in row]
    assert "a.py" in text and not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)


def test_no_two_submissions_share_a_page():
    names = page_names(["c/ada/model.py", "c/bo/model.py", "c/Ada-model.ipynb", "c/..py"])
    assert list(names.values()) == ["ada-model.html", "bo-model.html", "Ada-model-2.html", "page.html"]


def test_a_folder_without_submissions_is_refused(write, checked):
    write("class/.hidden", "")
    assert "There is no submission" in invoke("check", "class", "--csv", "marks.csv").stderr


def marks(write):
    invoke("check", "class", "--like", write("solution.py", work()), "--csv", "marks.csv")
    with open("marks.csv", encoding="utf-8-sig", newline="") as file:
        return {Path(row["submission"]).name: (row["verdict"], row["first finding"]) for row in csv.DictReader(file)}


def test_a_sheet_is_replaced_only_on_request(write, checked):
    write("marks.csv", "edited")
    arguments = "check", write("work.py", work()), "--csv", "marks.csv"
    assert "pass --overwrite" in invoke(*arguments).stderr and Path("marks.csv").read_text() == "edited"
    assert invoke(*arguments, "--overwrite").exit_code == 0 and "conforms" in Path("marks.csv").read_text("utf-8")


def test_work_is_marked_however_it_was_handed_in(write, checked):
    write("class/ada.PY", work())
    write("class/bo/HW.PY", work())
    write("class/cy/hw.rar", "")
    write("class/di.zip", "damaged")
    Path("class/ed").mkdir()
    for archive, source in ("class/ed/hw.zip", work()), ("class/flo.ZIP", "import torch\n("):
        with zipfile.ZipFile(archive, "w") as opened:
            opened.writestr("hw/model.py", source)
            opened.writestr("../escaped.py", "")
    found = marks(write)
    assert [name for name, (verdict, _) in found.items() if verdict == "conforms"] == ["ada.PY", "bo", "ed"]
    assert found["cy"] == ("unchecked", "It holds no Python file and no notebook.")
    assert "cannot be unpacked" in found["di.zip"][1] and str(Path("class/flo.ZIP/hw/model.py")) in found["flo.ZIP"][1]
    assert not list(Path().rglob("escaped.py"))


def test_a_draft_or_the_starter_file_beside_the_work_is_not_marked(write, checked):
    right, wrong = (work(sample=each).replace("): pass", "): return x") for each in ("conforming", "deviating"))
    starter = wrong.replace("return x", "raise NotImplementedError")
    beside = {"ada": ("hw_old.py", wrong), "bo": ("assignment.py", starter), "cy": ("hw2.py", wrong)}
    for student, (name, source) in (beside | {"di": ("hw2.py", right)}).items():
        write(f"class/{student}/hw.py", right)
        write(f"class/{student}/{name}", source)
    found = marks(write)
    assert [verdict for verdict, _ in found.values()] == ["conforms", "conforms", "unchecked", "conforms"]
    assert "hw_old.py" in found["ada"][1] and "unclear which file is the work" in found["cy"][1]
