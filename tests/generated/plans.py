"""A Transformer as a choice of design, spelling, names, sizes and extras, with at most one fault."""

from dataclasses import dataclass, replace

from hypothesis import strategies as st

# Each fault, with the plans in which it is one.
FAULTS = {
    "unscaled": lambda plan: True,
    "softmax over the queries": lambda plan: plan.product != "fused",
    "bare split": lambda plan: plan.key_heads > 1,
    "bare merge": lambda plan: plan.heads > 1,
    "dropout in eval": lambda plan: True,
    "padding ignored": lambda plan: plan.mask and "mask" in plan.mask and plan.kind != "model",
    "keys not turned": lambda plan: plan.positions.startswith("rotary"),
    "sine's sign lost": lambda plan: plan.positions.startswith("rotary"),
    "no residual": lambda plan: plan.kind != "attention",
    "no activation": lambda plan: plan.kind != "attention" and plan.feed_forward != "swiglu",
    "sample variance": lambda plan: plan.kind != "attention" and plan.norm == "by hand",
    "not causal": lambda plan: plan.kind == "model" and not plan.mask and not plan.window,
    "sees the next word": lambda plan: plan.kind == "model",
    "positions by row": lambda plan: plan.kind == "model" and plan.positions == "sinusoids",
    "one layer twice": lambda plan: plan.kind == "model" and plan.depth > 1,
    "cache restarts": lambda plan: plan.cache,
    "loss shifted twice": lambda plan: plan.loss == "inside",
    "loss detached": lambda plan: plan.loss,
}


@dataclass(frozen=True)
class Plan:
    # Design
    kind: str = "model"
    norm: str = "torch"
    norm_first: bool = True
    positions: str = "learned"
    causal: bool = True
    window: int = 0
    feed_forward: str = "relu"
    cache: bool = False
    loss: str = ""
    # Spelling
    product: str = "matmul"
    packed: bool = False
    sequence_first: bool = False
    result_last: bool = False
    # Names
    input: str = "x"
    mask: str = ""
    projections: str = "q k v out"
    # Sizes
    heads: int = 2
    key_heads: int = 2
    head_width: int = 8
    hidden: int = 20
    words: int = 23
    depth: int = 1
    # Extras
    extra: str = ""
    fault: str = ""


def choice(*options):
    return st.sampled_from(options)


@st.composite
def sound_plans(draw):
    kind = draw(choice("model", "model", "layer", "attention"))
    is_model, heads = kind == "model", draw(st.integers(1, 5))
    rotary = "rotary in halves", "rotary in pairs"
    causal = is_model or draw(st.booleans())
    extras = "gains", "condition", "second head"
    mixes = kind != "attention" and draw(st.integers(0, 24)) == 13
    return Plan(
        kind=kind,
        norm=draw(choice("torch", "by hand", "rms")),
        norm_first=draw(st.booleans()),
        positions=draw(choice("learned", "sinusoids", *rotary) if is_model else choice("", "", *rotary)),
        causal=causal,
        window=draw(choice(0, 0, 3, 5, 20)) * causal,
        feed_forward=draw(choice("relu", "gelu", "swiglu")),
        cache=is_model and not mixes and draw(st.booleans()),
        loss=draw(choice("", "inside", "by the caller")) if is_model else "",
        product=draw(choice("matmul", "einsum", "bmm", "fused")),
        packed=draw(st.booleans()),
        sequence_first=not is_model and draw(st.booleans()),
        result_last=draw(st.booleans()),
        input=draw(choice("x", "src", "emb", "hidden_states", "a", "query", "context", "memory")),
        mask=draw(choice("", "mask", "attention_mask", "b", "keep")),
        projections=draw(choice("q k v out", "a b c d", "value query key gate", "fc1 fc2 norm head")),
        heads=heads,
        key_heads=draw(choice(*(count for count in range(heads, 0, -1) if heads % count == 0))),
        head_width=draw(choice(8, 6, 4, 10)),
        hidden=draw(choice(20, 7, 24, 40)),
        words=draw(choice(23, 24, 40)),
        depth=draw(st.integers(1, 3)) if is_model else 1,
        extra="convolution" if mixes else draw(choice("", "", *extras)),
    )


@st.composite
def faulty_plans(draw):
    plan = draw(sound_plans())
    return replace(plan, fault=draw(choice(*(fault for fault, is_one in FAULTS.items() if is_one(plan)))))
