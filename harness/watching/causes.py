"""The silent bugs of training code."""

from ..core.causes import Cause

NEVER_CLEARED = Cause(
    "gradients.never-cleared",
    "Gradients are never cleared, so each step also applies those of every earlier step.",
    "A step should use the gradients of its own micro-batches.",
    "Call `optimizer.zero_grad()` once for each step.",
)
CLEARED_EARLY = Cause(
    "gradients.cleared-inside-window",
    "Gradients are cleared between the micro-batches of a step, so only the last one counts.",
    "A step should use the gradients of all its micro-batches.",
    "Call `zero_grad()` before the first micro-batch only.",
)
MEAN_OF_MEANS = Cause(
    "accumulation.mean-of-means",
    "Tokens of short micro-batches weigh {more}.",
    "Each counted token should weigh the same in a step.",
    "Sum each micro-batch's loss, and divide by the step's count of targets.",
)
DIVIDED_TWICE = Cause(
    "accumulation.divided-twice",
    "The loss is divided twice by the number of micro-batches.",
    "The weights of a step's tokens should add up to 1.",
    "Divide once. Accelerate and the Trainers do so for you.",
)
CLIP_LATE = Cause(
    "clipping.without-effect",
    "Gradients are clipped after the step or before the backward pass, where it has no effect.",
    "The step should get clipped gradients.",
    "Clip between the last `backward()` and `optimizer.step()`.",
)
CLIP_SCALED = Cause(
    "clipping.while-scaled",
    "Gradients are clipped while they still have the GradScaler's factor, which shrinks them to almost nothing.",
    "The limit is meant for the true gradients.",
    "Call `scaler.unscale_(optimizer)` first.",
)
CLIP_OFTEN = Cause(
    "clipping.each-micro-batch",
    "Gradients are clipped after each micro-batch, so earlier ones are shrunk several times.",
    "Accumulation should equal one large batch.",
    "Clip once, just before `optimizer.step()`.",
    "note",
)
UNSHIFTED = Cause(
    "labels.unshifted",
    "The labels are not shifted: the target at each position is its own input, so the model learns to copy.",
    "The target at a position should be the next input.",
    "Pair the inputs `ids[:, :-1]` with the targets `ids[:, 1:]`.",
)
SHIFTED_TWICE = Cause(
    "labels.shifted-twice",
    "The labels are shifted twice: the target at each position is the input two positions later.",
    UNSHIFTED.should,
    "Shift in one place: the data or the model.",
)
PADDING_COUNTED = Cause(
    "labels.padding-counted",
    "Padding is counted in the loss.",
    "No padding should be a target.",
    "Set the labels to -100 there, or pass `ignore_index`.",
)
END_IGNORED = Cause(
    "labels.end-token-ignored",
    "The end token is ignored along with the padding, so the model never learns to stop.",
    "The token that ends a row should be a target.",
    "Give padding an id of its own, or ignore it by position.",
)
NOT_LOGITS = Cause(
    "training-loss.not-of-logits",
    "The loss is given {something else than it expects}.",
    "`cross_entropy` takes logits and `nll_loss` log-probabilities, with the classes on axis 1.",
    "Leave out the softmax, and move axes with `transpose`.",
)
CONSTANT_TERM = Cause(
    "training-loss.term-without-gradient",
    "A term of the loss is detached or constant, so it trains nothing.",
    "Each term should give a gradient.",
    "Add the tensor itself, without `.item()`, `.detach()` or `torch.tensor(...)`.",
)
HIGH_START = Cause(
    "training-loss.starts-high",
    "The first loss is {far above that of a uniform guess}.",
    "A new model should start near the log of the number of classes.",
    "Start the head, or an embedding that is tied to it, with smaller weights.",
    "note",
)
LEFT_OUT = Cause(
    "optimizer.parameters-left-out",
    "{Some parameters} get gradients and are in no optimizer, so they keep their first values.",
    "What gets a gradient should be stepped.",
    "Give the optimizer all parameters, or freeze the others with `requires_grad_(False)`.",
)
STALE = Cause(
    "optimizer.stale-parameters",
    "The optimizer holds other parameters than the model that runs, so nothing is updated.",
    LEFT_OUT.should,
    "Make the optimizer after the model has been built, loaded or replaced.",
)
ROUNDED_AWAY = Cause(
    "optimizer.updates-rounded-away",
    "The weights are in half precision, where {most} updates are rounded away.",
    "An update should be near what it would be in exact numbers.",
    "Keep the weights in float32, and use `torch.autocast`.",
)
STUCK = Cause(
    "optimizer.stuck-at-zero",
    "{Some matrices} are zero and get zero gradients, since each waits for the other.",
    "Every parameter should come to have a gradient.",
    "Start only one factor of an adapter at zero.",
)
DECAY = Cause(
    "optimizer.uneven-decay",
    "{Some norms' gains} decay, and others do not.",
    "Parameters of one role should decay alike.",
    "Choose by `parameter.ndim < 2`, and not by name.",
    "note",
)
DECAY_SWAPPED = Cause(
    "optimizer.decay-swapped",
    "The norms' gains decay, and no matrix does.",
    "Weight decay is meant for the matrices.",
    "Exchange the two groups' `weight_decay`.",
)
NEVER_STEPPED = Cause(
    "schedule.never-stepped",
    "The scheduler is never stepped, so the learning rate stays at {its first value}.",
    "It should advance with the updates, or with the epochs.",
    "Call `scheduler.step()` after `optimizer.step()`.",
)
TOO_FAST = Cause(
    "schedule.by-micro-batch",
    "The scheduler is stepped for each micro-batch, so it runs {several} times too fast.",
    NEVER_STEPPED.should,
    "Step it only when the optimizer steps.",
)
LEFT_IN_EVAL = Cause(
    "mode.left-in-eval",
    "The model {is left in eval mode}, so it trains with dropout off.",
    "It should train in training mode.",
    "Call `model.train()` after each validation.",
)
VALIDATES_DROPPING = Cause(
    "mode.validates-with-dropout",
    "Validation runs in training mode, with dropout on.",
    "It should draw no random numbers.",
    "Call `model.eval()` before it, and `model.train()` after it.",
)
VALIDATION_MOVES_WEIGHTS = Cause(
    "validation.changes-weights",
    "Training goes on from other weights after each validation.",
    "Validation should change nothing.",
    "If an average is swapped in to be validated, keep a copy of the weights and put it back.",
)
VALIDATION_STEPS_SCHEDULE = Cause(
    "validation.advances-schedule",
    "The scheduler is stepped for each batch of the validation too.",
    VALIDATION_MOVES_WEIGHTS.should,
    "Step it only when the optimizer steps.",
)
SAME_BATCH = Cause(
    "batches.always-the-same",
    "Every step trains on the same batch.",
    "Batches should differ, unless one holds all the data.",
    "Make the iterator, the cursor and the seed once, outside the loop.",
)
ALIASED = Cause(
    "snapshot.aliases-the-weights",
    "{A copy of the weights} shares the memory of the live ones, so it changes with every step.",
    "A best state or an average should be a copy.",
    "Use `copy.deepcopy`.",
)
READS_AHEAD = Cause(
    "run.sees-the-future",
    "As the script calls it, the model sees the later tokens that it is to predict.",
    "A prediction should depend on earlier tokens only.",
    "Pass the causal mask.",
    explains=("run.padding-seen",),
)
ROWS_MIX = Cause(
    "run.rows-mix",
    "As the script calls it, one row of the batch changes the predictions for the others.",
    "Rows should be independent.",
    "Check `batch_first`, and every reshape of the batch axis.",
    explains=("run.sees-the-future", "run.padding-seen", "run.documents-mix"),
)
PADDING_SEEN = Cause(
    "run.padding-seen",
    "As the script calls it, the model attends to padding.",
    "Padding should change no prediction.",
    "Pass the padding mask to every attention that reads that input, and leave padding out of any pooling.",
)
DOCUMENTS_MIX = Cause(
    "run.documents-mix",
    "The script packs documents into a row and marks where they begin, and yet they attend to one another.",
    "A packed document should give what it gives alone.",
    "Build the attention mask from the same marks, and pass no mask that replaces it.",
)
RANKS_DRIFT = Cause(
    "ranks.weights-differ",
    "The ranks hold different weights, so their gradients are not averaged.",
    "All ranks should hold the same weights after each step.",
    "Call the DistributedDataParallel wrapper, and not the module inside it.",
)
RANKS_REPEAT = Cause(
    "ranks.same-data",
    "Every rank trains on the same batches.",
    "Each rank should get its own share of the data.",
    "Use a `DistributedSampler`, or add the rank to the seed of the data.",
)
RESUME = Cause(
    "resume.state-lost",
    "The resumed run does not have {the state} of the one that went on.",
    "A run that is resumed should take the same steps as one that never stopped.",
    "Save it with the checkpoint, and load it.",
)
UNFINISHED = Cause(
    "unchecked.run",
    "{The run could not be watched}.",
    "A script should take some steps of a `torch.optim` optimizer.",
    "Run it by itself first, with the same arguments.",
    "note",
    blocks=True,
)
