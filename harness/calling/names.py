"""Arguments whose names say what they are for, and that must not be taken for a mask on the attention."""

import re

LOSS_MASK = re.compile(r"(loss|labels?|targets?_loss|completion|response|answer)_?masks?").fullmatch
DOCUMENT_IDS = re.compile(r"(doc|document|packed_seq|sequence)_?ids?|seq_idx").fullmatch
BOUNDS = re.compile(r"cu_seq_?lens(_[qk])?").fullmatch


def is_no_mask(name: str) -> bool:
    return any(named(name) for named in (LOSS_MASK, DOCUMENT_IDS, BOUNDS))
