"""A catalogue of today's decoders: one small model, in which each design and each fault overrides a step.

`entry.module()` builds the whole model, and `entry.path` names the part of it that the entry changes.
"""

from . import attention_faults, experts_faults, feedforward, layers, masks, norms, rotary_faults, scores  # noqa: F401
from .entry import ENTRIES

SOUND = [entry for entry in ENTRIES.values() if not entry.faulty]
FAULTS = [entry for entry in ENTRIES.values() if entry.faulty]
