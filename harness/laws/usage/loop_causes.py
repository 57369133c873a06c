"""The ways in which a generation loop goes wrong."""

from ...core.causes import Cause

GREEDY = "Greedy generation should append the argmax of the full pass's last logits, and repeat."
ENDS = "Each row should stop at its own end token, and stay stopped."
ALONE = "A row in a padded batch should get what it gets alone."

NOT_GREEDY = Cause(
    "generation.not-greedy",
    "Greedy generation does not give the tokens that the full pass finds likeliest.",
    GREEDY,
    "Compare the logits that the loop reads at the first wrong token with those of a full pass.",
)
FIRST_POSITION = Cause(
    "generation.first-position",
    "The loop reads the logits of the first position.",
    GREEDY,
    "Take `logits[:, -1]`.",
)
EARLIER_POSITION = Cause(
    "generation.earlier-position",
    "The loop reads the logits of the last position but one.",
    GREEDY,
    "Feed the whole sequence and take `logits[:, -1]`. Only training drops the last token.",
)
FORGETS = Cause(
    "generation.forgets-the-context",
    "The loop predicts from the last token alone.",
    GREEDY,
    "Feed the whole sequence, or pass the cache on from each step to the next.",
)
LIMIT = Cause(
    "generation.length-limit",
    "The number of new tokens is not what the limit allows.",
    "With no end token, the result should be exactly as long as was asked.",
    "Count the token that the prompt's pass yields, and compare lengths with `<`.",
)
RUNAWAY = Cause(
    "generation.does-not-stop",
    "The loop runs past its limit, and was cut off after {many} passes.",
    "It should stop at the limit, whether or not an end token comes.",
    "Test the length in the loop's condition, and advance the counter on every path.",
)
END_IGNORED = Cause(
    "generation.end-token-ignored",
    "The loop goes on after the end token that it was given.",
    ENDS,
    "Compare each new token with the end token, and stop.",
)
RUNS_ON = Cause(
    "generation.rows-run-on",
    "In a batch, a row goes on generating after its end token.",
    ENDS,
    "Keep a flag for each row, `finished |= token == end`, and append padding where it is set.",
)
STOPS_EARLY = Cause(
    "generation.rows-stop-early",
    "A row stops before its own end token, when another row ends.",
    ENDS,
    "Leave the loop when all rows have ended, not when any has.",
)
END_IN_PROMPT = Cause(
    "generation.end-token-in-prompt",
    "An end token inside the prompt stops the generation.",
    "Only a generated end token should stop a row.",
    "Look for the end token among the new tokens only.",
)
PADDING_SEEN = Cause(
    "generation.padding-seen",
    "The loop lets the model attend to the padding of a prompt or a source.",
    ALONE,
    "Pass the padding mask at every step, and extend it for each new token.",
)
PADDING_COUNTS = Cause(
    "generation.padding-counts",
    "A padded row generates other tokens than alone: padding counts as positions.",
    ALONE,
    "Pad on the left, and take positions from the mask: `mask.cumsum(-1) - 1`.",
)
STALE = Cause(
    "generation.stale-state",
    "A second call of the loop is affected by the first.",
    "The same prompt should give the same tokens, whatever came before.",
    "Empty the cache at the start of the loop.",
)
KEEPS_OLDEST = Cause(
    "generation.crop-keeps-oldest",
    "Past the context, the loop keeps the oldest tokens.",
    "It should keep the newest.",
    "Crop with `ids[:, -context:]`.",
)
PROMPT_LOST = Cause(
    "generation.crop-cuts-result",
    "Past the context, the start of the result is cut off.",
    "Only the model's input should be cropped.",
    "Crop into a variable of its own, and append to the whole sequence.",
)
BEAMS = Cause(
    "generation.beam-search",
    "Beam search does not find the sequence that it defines.",
    "At each step it should keep the continuations with the largest sums of log-probabilities, and return the best.",
    "Add log-probabilities, start from one live beam, and reorder the tokens and the cache by each beam's parent.",
)
