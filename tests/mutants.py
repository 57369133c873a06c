"""Run the clauses on each mutant of the model code, in a temporary copy. Run by `nox -s mutants`."""

import argparse
import gc
import importlib
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import tomllib
from contextlib import chdir, suppress
from pathlib import Path

import pytest

from tools.gate import model_code
from tools.mutation import mutants_of

ROOT = Path(__file__).parents[1]
EQUIVALENTS = ROOT / "tests/tools/equivalents.toml"
FLOOR = 95
SUITE = ["spec", "conformance", "tests/tutorial"]
SECONDS, BYTES = 60, 4 << 30  # for one test: a mutant may loop for ever, or raise a size to a power
# Imported once here, so that no forked run pays for them. None of the project's code may be among them.
LIBRARIES = "torch", "torch._dynamo", "torch.testing", "jaxtyping", "safetensors.torch"


class Watch:
    """A pytest plugin that runs the quickest tests first, and sends each test's name and time as they are known."""

    def __init__(self, pipe, times):
        self.pipe, self.times = pipe, times

    def pytest_collection_modifyitems(self, items):
        assert Path(sys.modules["transformer_spec.impl"].__file__).is_relative_to(Path.cwd()), "not the copy"
        items.sort(key=lambda item: self.times.get(item.nodeid, 0))

    def pytest_runtest_logstart(self, nodeid):
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        self.pipe.send((nodeid, 0))

    def pytest_runtest_logreport(self, report):
        if report.when == "call":
            self.pipe.send((report.nodeid, report.duration))


def run(tests, times):
    """Whether the tests pass in a forked process, and the time of each that started, in order."""
    reader, writer = multiprocessing.Pipe(duplex=False)

    def child():
        resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        with open("pytest.log", "w") as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        options = "-xq", "--tb=no", "--assert=plain", "--import-mode=importlib", "--rootdir=.", "-pno:cacheprovider"
        sys.exit(pytest.main([*options, *tests], [Watch(writer, times)]))

    process, started = multiprocessing.get_context("fork").Process(target=child), {}
    process.start()
    writer.close()
    with reader, suppress(EOFError):
        while True:
            started.update([reader.recv()])
    process.join()
    return process.exitcode == 0, started


def copy_package(folder):
    """The folders as one real package, which is found before any installed one."""
    package, ignore = folder / "transformer_spec", shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "harness", package, ignore=ignore)
    for name in ("impl", "golden", *SUITE):
        shutil.copytree(ROOT / name, package / name, ignore=ignore)
    sys.path.insert(0, str(folder))
    return package


def survivors(mutants):
    """Run each mutant, in the current folder. The tests that killed its neighbours get the first try."""
    passed, times = run(SUITE, {})
    if not passed:
        sys.exit(f"The clauses fail with no mutant:\n{Path('pytest.log').read_text()}")
    # Python knows a changed file by its size and its second, which two mutants may share.
    for compiled in list(Path("impl").rglob("__pycache__")):
        shutil.rmtree(compiled)
    sys.dont_write_bytecode = True
    killers = {}
    for number, mutant in enumerate(mutants, 1):
        path, recent = Path("impl", mutant.file), killers.setdefault(mutant.file, [])
        original = path.read_bytes()
        path.write_text(mutant.source, encoding="utf-8")
        for tests in filter(None, [recent[:3], SUITE]):
            passed, started = run(tests, times | dict.fromkeys(recent, 0))
            if not passed:
                recent[:] = dict.fromkeys([*list(started)[-1:], *recent])
                break
        else:
            yield mutant
        path.write_bytes(original)
        if number % 50 == 0:
            print(f"{number} of {len(mutants)} run", flush=True)


def reasons():
    """Why a mutant cannot be killed, by its file and change."""
    listed = tomllib.loads(EQUIVALENTS.read_text(encoding="utf-8"))
    if (version := listed["version"]) != 1:
        sys.exit(f"{EQUIVALENTS.name} has version {version}, expected 1")
    return {tuple(each.split(": ", 1)): group["why"] for group in listed["group"] for each in group["mutants"]}


def main():
    with chdir(ROOT):
        files = {path.relative_to("impl").as_posix(): ROOT / path for path in model_code()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", metavar="FILE", help="only these files of impl/, such as masks.py")
    parser.add_argument("--sample", type=int, metavar="N", help="only N mutants, the same ones each time")
    options = parser.parse_args()
    if unknown := set(options.files) - set(files):
        parser.error(f"no such file: {', '.join(sorted(unknown))}; choose from {', '.join(files)}")
    names, why = options.files or list(files), reasons()
    mutants = [mutant for name in names for mutant in mutants_of(files[name], name)]
    stale = sorted({key for key in why if key[0] in names} - {(mutant.file, mutant.change) for mutant in mutants})
    size = len(mutants) if options.sample is None else options.sample
    if not 1 <= size <= len(mutants):
        parser.error(f"there are {len(mutants)} mutants, so {size} cannot be run")
    chosen = [mutants[index] for index in sorted(random.Random(0).sample(range(len(mutants)), size))]

    # An equivalent mutant would sit through the whole suite. It counts as a survivor without that.
    equivalent = [mutant for mutant in chosen if (mutant.file, mutant.change) in why]
    for mutant in equivalent:
        print(f"equivalent  {mutant}\n            {why[mutant.file, mutant.change]}")
    os.environ |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}
    for library in LIBRARIES:
        importlib.import_module(library)
    gc.freeze()  # or each run would end by searching them for garbage
    unexplained = 0
    with tempfile.TemporaryDirectory() as folder, chdir(copy_package(Path(folder).resolve())):
        for mutant in survivors([mutant for mutant in chosen if mutant not in equivalent]):
            print(f"SURVIVED    {mutant}", flush=True)
            unexplained += 1
    for file, change in stale:
        print(f"STALE       {EQUIVALENTS.name} lists a mutant that no longer exists: {file}: {change}")
    killed = size - len(equivalent) - unexplained
    print(f"\nKilled {killed} of {size} mutants ({killed / size:.1%}, floor {FLOOR}%), out of {len(mutants)} in all.")
    print(f"Survivors: {len(equivalent)} equivalent, {unexplained} unexplained.")
    return bool(unexplained or stale or (not options.files and 100 * killed < FLOOR * size))


if __name__ == "__main__":
    sys.exit(main())
