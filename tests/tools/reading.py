"""A pytest plugin: `pytest spec -v` prints each clause once, by topic. `-vv` lists every run as usual."""

import textwrap
from collections import defaultdict

from .topics import by_topic


def clause_of(item):
    return getattr(getattr(item, "function", None), "clause", None)


class Reading:
    def __init__(self):
        self.clauses = {}  # by node id, if they are to be printed
        self.outcomes = {}

    def pytest_itemcollected(self, item):
        if clause := clause_of(item):
            item.user_properties.append(("clause", clause.id))  # for the gate, through JUnit XML

    def pytest_collection_finish(self, session):
        option = session.config.option
        if option.verbose == 1 and not option.collectonly and all(map(clause_of, session.items)):
            self.clauses = {item.nodeid: clause_of(item) for item in session.items}
            option.verbose = 0

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.outcomes[report.nodeid] = report.outcome

    def pytest_terminal_summary(self, terminalreporter):
        runs = defaultdict(list)
        for node, clause in self.clauses.items():
            runs[clause].append(self.outcomes.get(node))
        for title, clauses in by_topic(runs).items():
            terminalreporter.section(title, sep="-", bold=True)
            for clause in clauses:
                word, colour = verdict(runs[clause])
                terminalreporter.write(f"{word:9}", **{colour: True})
                terminalreporter.line(f"{clause.id} ({runs[clause].count('passed')}/{len(runs[clause])})")
                terminalreporter.line(textwrap.indent(textwrap.fill(clause.statement, 100), " " * 11))


def verdict(outcomes):
    if "failed" in outcomes:
        return "FAILED", "red"
    return ("holds", "green") if set(outcomes) == {"passed"} else ("NOT RUN", "yellow")
