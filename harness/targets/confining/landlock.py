"""Have Linux refuse every write outside some folders, to this process and all that it starts. It needs no privilege.

https://docs.kernel.org/userspace-api/landlock.html
"""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446  # system calls, the same on every architecture
ASK_VERSION, PATH_BENEATH, NO_NEW_PRIVILEGES = 1, 1, 38
# By Landlock's version: to write, remove and make; to move between folders; to truncate.
RIGHTS = {1: 0b1_1111_1111_0010, 2: 1 << 13, 3: 1 << 14}


def restrict(folders: Iterable[str]) -> bool:
    """Whether the system could. It binds only the calling thread and later ones, and cannot be undone."""
    if sys.platform != "linux" or (version := _call(CREATE_RULESET, None, 0, ASK_VERSION)) < 1:
        return False
    rights = sum(bits for since, bits in RIGHTS.items() if since <= version)
    rules = _call(CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for folder in filter(os.path.isdir, folders):
        opened = os.open(folder, os.O_PATH)
        _call(ADD_RULE, rules, PATH_BENEATH, struct.pack("=Qi", rights, opened), 0)
        os.close(opened)
    ctypes.CDLL(None).prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    is_bound = _call(RESTRICT_SELF, rules, 0) == 0
    os.close(rules)
    return is_bound


def _call(number: int, *arguments: int | bytes | None) -> int:
    widened = (ctypes.c_long(each) if isinstance(each, int) else each for each in arguments)
    return int(ctypes.CDLL(None).syscall(ctypes.c_long(number), *widened))
