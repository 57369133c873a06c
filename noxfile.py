"""The project's tasks. `nox -l` lists them; docs/testing.md explains them."""

import os
import sys
import tempfile
import tomllib
from pathlib import Path

import nox

ROOT = Path(__file__).parent
SHARED = ROOT / ".nox" / "shared"
TORCH = "torch==2.13.0"
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # the tensors are tiny, and workers would fight over the cores
TOUCHES_TORCH = [  # the tests that lean hardest on how torch works inside
    "tests/tracing",
    "tests/probes/test_gradients.py",
    "tests/probes/test_precision.py",
    "tests/parts/test_spellings.py",
    "tests/usage/test_check.py",
    "tests/comparing/test_gate.py",
    "tests/commands/test_confining.py",
]

nox.options.sessions = ["gate"]
nox.options.default_venv_backend = "none"  # nox would install torch once for each session


def program(environment, name):
    return environment / ("Scripts" if os.name == "nt" else "bin") / name


def install(session, name, *requirements):
    """Into the shared environment, unless the same was installed there under the same pyproject.toml."""
    stamp, wanted = SHARED / f"{name}.stamp", repr((requirements, (ROOT / "pyproject.toml").read_bytes()))
    if stamp.exists() and stamp.read_text(encoding="utf-8") == wanted:
        return
    if not program(SHARED, "python").exists():
        session.run(sys.executable, "-m", "venv", "--clear", SHARED, external=True)
    session.run(program(SHARED, "python"), "-m", "pip", "install", "--quiet", TORCH, *requirements, external=True)
    stamp.write_text(wanted, encoding="utf-8")


def install_project(session):
    install(session, "project", "--editable", f"{ROOT}[dev]")


def python(session, *arguments, needs=None, env=ONE_THREAD):
    """Run the shared environment's Python, with tests/ importable and the package that it `needs` installed."""
    install_project(session)
    if needs:
        install(session, needs, needs)
    path = os.pathsep.join([str(program(SHARED, "python").parent), os.environ["PATH"]])
    session.run(program(SHARED, "python"), *arguments, env={"PATH": path, "PYTHONPATH": str(ROOT / "tests"), **env})


@nox.session
def conformance(session):
    """Compare with torch.nn and the goldens, and show the translations of a newly trained model."""
    python(session, "-m", "pytest", "conformance", "-rfEP", *session.posargs)


@nox.session
def spec(session):
    """Run the specification and print it, clause by clause."""
    python(session, "-m", "pytest", "spec", "-v", *session.posargs)


@nox.session
def coverage(session):
    """Branch coverage of the model code by spec/ and conformance/, also as HTML and XML."""
    python(session, "-m", "tools.gate", "--coverage")


@nox.session
def gate(session):
    """What must hold before and after a change to impl/."""
    python(session, "-m", "tools.gate")


@nox.session
def tests(session):
    """The gate, and the tests of the harness, the commands and the tools."""
    python(session, "-m", "tools.gate", "--tests")


@nox.session
def golden(session):
    """Retrain, rewrite golden/ and print what changed."""
    python(session, "-m", "tools.goldens")
    python(session, "-m", "tools.modern_golden")


@nox.session
def recipe(session):
    """Train the demo from 20 seeds in each mask setting, and count those that give both translations."""
    python(session, "-m", "tools.recipe")


@nox.session
def docs(session):
    """Regenerate docs/specification.md from the clauses."""
    python(session, "-m", "tools.specification")


@nox.session
def picture(session):
    """Remake docs/report.png from the real page, with the chromium on PATH."""
    python(session, "-m", "tools.picture", needs="playwright")


@nox.session
def faults(session):
    """Which clause catches each fault of the catalogue."""
    python(session, "-m", "catalogue", *session.posargs)


@nox.session
def pairs(session):
    """How often `check` names both causes when two faults of the catalogue meet in one module."""
    python(session, "-m", "tools.pairs", *session.posargs)


@nox.session
def generated(session):
    """Check 2,000 generated Transformers, or as many as stand after `--`, and list the wrong verdicts."""
    python(session, "-m", "generated.long_run", *session.posargs)


@nox.session
def mutants(session):
    """Mutate the model code in a temporary copy, and count what the clauses kill."""
    python(session, "tests/mutants.py", *session.posargs, needs="cosmic-ray")


@nox.session
def bench(session):
    """Run the benchmarks, or those named after `--`."""
    scripts = {path.stem: path for path in sorted((ROOT / "benchmarks").glob("*.py"))}
    if unknown := set(session.posargs) - set(scripts):
        session.error(f"no benchmark is called {sorted(unknown)}; choose from {list(scripts)}")
    for name in session.posargs or scripts:
        python(session, scripts[name], needs="transformers" if name in ("models", "porting") else None, env={})


@nox.session
def ecosystem(session):
    """Check the models of transformers, timm and diffusers, and watch the Trainer, Accelerate and Lightning."""
    install(session, "trainers", "accelerate", "lightning", "datasets", "diffusers")
    install(session, "timm", "--no-deps", "timm")  # its torchvision would replace torch
    python(session, "-m", "pytest", "tests/ecosystem", *session.posargs, needs="transformers")


@nox.session
def triton(session):
    """Check a Triton kernel, on the GPU or else through Triton's interpreter."""
    python(session, "-m", "pytest", "tests/compiled", *session.posargs, needs="triton")


@nox.session
def page(session):
    """Test the HTML report in the chromium on PATH."""
    python(session, "-m", "pytest", "tests/page", *session.posargs, needs="playwright")


def use_commands(session):
    """Each must exit with 0: the example conforms, and its refactor behaves as recorded."""
    before, after = (f"{ROOT}/examples/refactor/{name}.py:Model" for name in ("before", "after"))
    with tempfile.TemporaryDirectory() as folder, session.chdir(folder):
        for arguments in ("check", before, "--html", "page.html"), ("record", before, "old"), ("verify", after, "old"):
            session.run("transformer-spec", *arguments, env=ONE_THREAD)


@nox.session(venv_backend="venv")
def torch(session):
    """Run the clauses, `check`, `record` and `verify` on another torch: nox -s torch --force-python 3.13 -- 2.9.1"""
    if len(session.posargs) != 1:
        session.error("name one torch version, as in: nox -s torch -- 2.9.1")
    session.install(f"torch=={session.posargs[0]}", "--editable", ".")
    session.run("pytest", "spec", "conformance", env=ONE_THREAD)
    use_commands(session)


@nox.session(venv_backend="venv")
def newest(session):
    """Run the clauses, the commands and a sample of the harness's tests on the newest torch."""
    session.install("uv")  # it fetches those gigabytes side by side
    session.run("uv", "pip", "install", "--quiet", "--upgrade", "--compile-bytecode", "torch", "--editable", ".[dev]")
    session.run("python", "-c", "import torch; print('torch', torch.__version__)")
    session.run("pytest", "--quiet", "spec", "conformance", env=ONE_THREAD)
    session.run("pytest", "--quiet", "-n=auto", *TOUCHES_TORCH, env=ONE_THREAD)
    use_commands(session)


@nox.session(venv_backend="venv")
def lowest(session):
    """Run on the lowest version of each library that pyproject.toml declares; of torch too, with `-- torch`."""
    if session.posargs not in ([], ["torch"]):
        session.error("the only argument is `torch`, as in: nox -s lowest -- torch")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    floors = [each.replace(">=", "==") for each in project["dependencies"] + extras["plot"] + extras["scores"]]
    if not session.posargs:
        floors = [TORCH if floor.startswith("torch==") else floor for floor in floors]
    session.install(*floors, "beartype", "--editable", ".")
    session.run("pytest", "--quiet", "spec", "conformance", "tests/demo", env=ONE_THREAD)
    session.run("pytest", "--quiet", "tests/commands", "-k", "notebook", env=ONE_THREAD)
    use_commands(session)


def site_packages(session, environment):
    code = "import sysconfig; print(sysconfig.get_path('purelib'))"
    return Path(session.run(program(environment, "python"), "-c", code, external=True, silent=True).strip())


@nox.session(venv_backend="venv")
def package(session):
    """Install a built wheel, then the last commit by its git URL, and use each outside the checkout."""
    install_project(session)
    own = Path(session.virtualenv.location)
    # This lends the shared libraries, torch above all. It leaves out the checkout, which needs a .pth file there.
    (site_packages(session, own) / "shared.pth").write_text(str(site_packages(session, SHARED)), encoding="utf-8")
    session.install("build")
    apart = f"--confcutdir={own}"  # it lies in the checkout, whose conftest.py must not load
    with tempfile.TemporaryDirectory() as outside, session.chdir(outside):
        session.run("python", "-m", "build", "--outdir", ".", ROOT, silent=True)
        for source in (str(next(Path(outside).glob("*.whl"))), f"git+{ROOT.as_uri()}"):
            session.install("--no-deps", "--ignore-installed", source)
            printed = session.run("transformer-demo", "demo", env={"PYTHONUTF8": "1", **ONE_THREAD}, silent=True)
            for translation in ("我 是 钢铁 侠", "我 爱 你 三 千 遍"):
                if str(["<bos>", *translation.split(), "<eos>"]) not in printed:
                    session.error(f"installed from {source}, the demo does not print {translation}:\n{printed}")
            shipped = "transformer_spec.spec", "transformer_spec.conformance"
            session.run("python", "-m", "pytest", "--quiet", apart, "--pyargs", *shipped, env=ONE_THREAD)
            session.run("pip", "uninstall", "--yes", "--quiet", "transformer-spec")
