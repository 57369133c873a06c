"""Named faults that the clauses must catch, and correct rewrites that they must accept.

`base` and `demo` are a correct model cut into steps. Every other file here is searched for entries.
"""

import importlib
import pkgutil

from catalogue.entry import BASE, Entry, combine, fault, rewrite

__all__ = ["BASE", "FAULTS", "REWRITES", "Entry", "combine", "fault", "rewrite"]

_files = [importlib.import_module(f"catalogue.{f.name}") for f in pkgutil.iter_modules(__path__) if f.name[0] != "_"]
_entries = dict.fromkeys(value for file in _files for value in vars(file).values() if isinstance(value, Entry))

FAULTS = [entry for entry in _entries if entry.clause]
REWRITES = [entry for entry in _entries if entry.changes and not entry.clause]
