"""Arguments whose names say what they are for."""

import re

LOSS_MASK = re.compile(r"(loss|labels?|targets?_loss|completion|response|answer)_?masks?").fullmatch
DOCUMENT_IDS = re.compile(r"(doc|document|packed_seq|sequence)_?ids?|seq_idx").fullmatch
BOUNDS = re.compile(r"cu_seq_?lens(_[qk])?").fullmatch
INDICES = re.compile(r"_indices$").search
IS_CONDITION = re.compile(r"^(?!.*mask).*(time|cond|context|text|class_label|encoder_hidden)|^(t|c|y|temb)$").search
IS_PADDING_MASK = re.compile(r"(?!output_|return_)(.*(attention|attn|padding|pad|text|cond|src))?_?mask").fullmatch
IS_LENGTHS = re.compile(r"len(s|gths?)$").search


def is_no_mask(name: str) -> bool:
    return any(named(name) for named in (LOSS_MASK, DOCUMENT_IDS, BOUNDS, INDICES))
