"""Everything that comes before step 1. The run folder is written to only once all of it has worked."""

import json
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch

from legato.api import budget
from legato.api.inspection import model_of
from legato.api.model import find_model, write_header
from legato.api.run_folder import Choices, Identity, RunFolder
from legato.api.screening import Screening
from legato.batching import plan as planning
from legato.batching.feed import derive_columns
from legato.distributed.world import World
from legato.files import fingerprint, write_text
from legato.models.recognition import RecognitionTask
from legato.progress import log
from legato.recipes.schema import Recipe
from legato.store.packing import Source, open_source
from legato.store.reader import Store
from legato.task import Task
from legato.text.tokenizers import make_tokenizer, saved_tokenizer
from legato.training.checkpoints import WEIGHTS, load_weights

SET_ASIDE = "set_aside.jsonl"


@dataclass(frozen=True)
class Request:
    """What the user asked for. Each rank gets a copy."""

    recipe: Recipe
    task: Task | None  # None means the recipe's model
    train: Source
    valid: Source | None
    out: Path
    init: Path | None


@dataclass(frozen=True)
class Setup:
    recipe: Recipe
    folder: RunFolder
    task: Task
    train: Store
    valid: Store | None
    plan: planning.Plan
    terms: list[str]
    choices: Choices


def set_up(request: Request, world: World, held: ExitStack) -> Setup:
    """The leader goes first, and keeps the folder's lock in `held`. To the others it is a resumed run."""
    recipe, folder = request.recipe, RunFolder(request.out)
    folder.check_recipe(recipe)
    rate = model_of(recipe).features.sample_rate if request.task is None else request.task.sample_rate
    train = open_source(request.train, rate)
    valid = None if request.valid is None else open_source(request.valid, rate)
    task = _task(request, folder, train).to(world.device)
    identity = Identity(
        _shapes(task), train.fingerprint, valid.fingerprint if valid else None, planning.VERSION
    )
    folder.check_identity(identity)
    screening = Screening(task, train, recipe.augment.speeds)
    screening.require_some()
    if valid is not None:
        derive_columns(valid, task.columns())
    seconds, tokens, usable = train.seconds, screening.tokens, screening.usable
    choices = budget.choose(recipe, task, world, seconds[usable], tokens[usable], folder.choices())
    if world.leads:
        held.enter_context(folder.locked())
        _claim(request, folder, task, identity, choices, train, screening)
    plan = planning.Plan(
        seconds, tokens, choices.batch_seconds, recipe.seed, speeds=recipe.augment.speeds, use=usable
    )
    return Setup(recipe, folder, task, train, valid, plan, list(task.counts(screening.sizes)), choices)


def _task(request: Request, folder: RunFolder, train: Store) -> Task:
    # Once a run has weights of its own, the model it started from may be gone.
    start = find_model(request.init) if request.init and not (folder.model / WEIGHTS).exists() else None
    task = request.task
    if task is None:
        model = model_of(request.recipe)
        saved = folder.model if folder.claimed else start
        if saved is None:
            tokenizer = make_tokenizer(model.text, train.texts())
        else:
            tokenizer = saved_tokenizer(saved, model.text.lowercase)
        torch.manual_seed(request.recipe.seed)
        task = model.build(tokenizer)
    if start is not None:
        load_weights(task, start / WEIGHTS)
        log.info(f"Starting from all the weights of {start}")
    return task


def _shapes(task: Task) -> str:
    return fingerprint({name: list(tensor.shape) for name, tensor in task.state_dict().items()})


def _claim(
    request: Request,
    folder: RunFolder,
    task: Task,
    identity: Identity,
    choices: Choices,
    train: Store,
    screening: Screening,
) -> None:
    # Again, now under the lock: another command may have come and gone while this one was packing.
    folder.check_recipe(request.recipe)
    folder.check_identity(identity)
    if not folder.claimed:
        write_header(folder.model, float(train.seconds[screening.usable].max()))
        if isinstance(task, RecognitionTask):
            task.tokenizer.save(folder.model)
    names = {"task": type(task).__name__, "train": _name(request.train), "valid": _name(request.valid)}
    folder.claim(request.recipe, identity, names, choices)
    if screening.problems:
        write_text(folder.path / SET_ASIDE, "".join(json.dumps(row) + "\n" for row in screening.problems))
        log.warning(f"Set aside {screening.describe()}. They are listed in {folder.path / SET_ASIDE}")


def _name(source: Source | None) -> str | None:
    return None if source is None else str(source.path if isinstance(source, Store) else source)
