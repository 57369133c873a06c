"""A clause's topic is the part of its id before the dot."""

TITLES = {
    "shape": "Shapes",
    "attention": "Attention",
    "mask": "Masks",
    "layer": "Layers and stacks",
    "norm": "Layers and stacks",
    "decoder": "Layers and stacks",
    "positions": "Positions",
    "dropout": "Dropout",
    "call": "Calls, parameters and gradients",
    "build": "Calls, parameters and gradients",
    "parameters": "Calls, parameters and gradients",
    "gradient": "Calls, parameters and gradients",
    "declared": "What a module declares",
    "precision": "Calls, parameters and gradients",
    "model": "Whole models",
    "condition": "Images, conditions and windows",
    "patches": "Images, conditions and windows",
    "kernel": "Attention kernels",
    "run": "Training runs",
    "names": "The tutorial's interface",
    "head": "The tutorial's model",
    "data": "The tutorial's data",
    "training": "The tutorial's training",
    "greedy": "The tutorial's inference",
    "errors": "Bad input",
    "translator": "The translator",
    "loss": "Losses",
    "cache": "Caches",
    "decoding": "Batched decoding",
    "torch": "Equality with torch.nn",
    "golden": "Goldens",
    "quirk": "Where torch departs from itself",
}


def by_topic(clauses):
    """Clauses under their topic's title: the topics above in reading order, then any other."""
    groups = {title: [] for title in TITLES.values()}
    for clause in clauses:
        topic = clause.id.partition(".")[0]
        groups.setdefault(TITLES.get(topic, topic.replace("-", " ").capitalize()), []).append(clause)
    return {title: group for title, group in groups.items() if group}
