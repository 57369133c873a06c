"""A run in its directory: start or resume it, then report and save its progress."""

from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from rich.console import Console
from rich.progress import track

from . import checkpoint, trainer
from .errors import InputError
from .examples import Examples
from .run import Recipe, Run

SAVE_EVERY = 250  # steps


def open_run(directory: Path, recipe: Recipe, examples: Examples, *, overwrite: bool) -> Run:
    """The run that `directory` holds, if it is this one, or else a new run."""
    if overwrite or not (directory / checkpoint.FILE_NAME).exists():
        run = trainer.start(recipe, examples)
        checkpoint.save(run, directory)  # claims the directory, and shows at once if it cannot be written
        return run
    run = checkpoint.load(directory)
    differences = [
        f"{name} {value!r}, not {getattr(recipe, name)}"
        for name, value in asdict(run.recipe).items()
        if value != getattr(recipe, name)
    ]
    if run.corpus_digest != examples.digest:
        differences.append("other sentence pairs")
    if differences:
        raise InputError(
            f"{directory} holds another run ({'; '.join(differences)});"
            " choose another --out, or pass --overwrite to replace it"
        )
    if run.step < recipe.steps:
        checkpoint.save(run, directory)  # or a directory that cannot be written would cost the steps until the next
    return run


def finish_run(run: Run, directory: Path, examples: Examples, save_every: int = SAVE_EVERY) -> None:
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    steps, losses = run.recipe.steps, []
    if run.step:
        console.print(f"Resuming after step {run.step} of {steps}." if run.step < steps else "Already trained.")
    training = trainer.train(run, examples.training)
    bar = track(training, "Training", steps, run.step, console=console, transient=True, disable=not console.is_terminal)
    for loss in bar:
        losses.append(loss)
        if run.step % save_every == 0 or run.step == steps:
            checkpoint.save(run, directory)
            report = f"step {run.step}/{steps}  training loss {fmean(losses):.3f}"
            if examples.validation:
                report += f"  validation loss {trainer.validation_loss(run, examples.validation):.3f}"
            console.print(report)
            losses.clear()
