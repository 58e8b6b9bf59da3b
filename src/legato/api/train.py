"""`legato.train`: puts the loop together on every rank, and runs it."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, cast

import torch

from legato.api.budget import agreed
from legato.api.model_folder import publish
from legato.api.setup import Request, Setup, set_up
from legato.api.summary import announce, summarise
from legato.batching.feed import Feed
from legato.corpus.source import PathLike
from legato.distributed import link
from legato.distributed.devices import cuda_clock, let_segments_grow, share_of_cores
from legato.distributed.launch import launch
from legato.distributed.world import World
from legato.doctor.meter import Meter
from legato.doctor.output import write_report
from legato.doctor.report import describe
from legato.doctor.traces import read_run
from legato.errors import LegatoError
from legato.files import fingerprint, full_disk, remove_partial, write_json
from legato.machine import bound_kernel_cache, keep_freed_memory
from legato.ops import hot
from legato.progress import Bar, log
from legato.recipes.files import PATH_KEYS, flatten
from legato.recipes.loading import load_recipe
from legato.store.packing import Source
from legato.task import Task
from legato.trace.events import rank_file
from legato.trace.recorder import Recorder
from legato.training.acceleration import USUAL_SHAPES, Accelerator
from legato.training.checkpoints import WEIGHTS, Checkpoints, checkpoint_path, load_weights
from legato.training.history import History
from legato.training.local import LocalUpdater
from legato.training.logbook import Logbook
from legato.training.loop import Intervals, Loop
from legato.training.monitor import Monitor
from legato.training.precision import Name, Precision
from legato.training.scoring import Scorer
from legato.training.skips import Skips
from legato.training.supply import Supply
from legato.training.update import Updater

SAME_COMMAND = "Give all ranks the same command and corpus, and an --out that they all see."


def train(
    task: Task | PathLike,
    train: Source | Sequence[Source],
    valid: Source | None = None,
    *,
    out: PathLike,
    settings: Mapping[str, Any] | None = None,
    ranks: int | None = None,
    init: PathLike | None = None,
) -> dict[str, Any]:
    """Train a Task, or the model of a recipe given by name or path, and return the run's summary.

    Several training corpora are mixed, by `data.weights` if it is set.
    `settings` are recipe keys, such as `{"train.steps": 100}`. The same call again resumes. A Task ends
    with the weights of the last step; `out/model` has the best. On a stop signal the run saves, and
    then raises KeyboardInterrupt.
    """
    if not isinstance(task, Task | str | os.PathLike):
        raise LegatoError(f"Give `train` a legato.Task or a recipe, not a {type(task).__name__}.")
    own, recipe = (
        (task, load_recipe(None, settings)) if isinstance(task, Task) else (None, load_recipe(task, settings))
    )
    sources = list(train) if isinstance(train, list | tuple) else [cast(Source, train)]
    if not sources:
        raise LegatoError("Name at least one corpus to train on.")
    request = Request(recipe, own, sources, valid, Path(out), None if init is None else Path(init))
    summary = launch(partial(_train_rank, request), ranks)
    if own is not None and summary["ranks"] > 1:
        load_weights(own, checkpoint_path(request.out / "checkpoints", summary["steps"]) / WEIGHTS)
    if not summary["finished"]:
        log.info(f"Stopped and saved at step {summary['steps']}. The same command resumes.")
        raise KeyboardInterrupt
    return summary


def _train_rank(request: Request, world: World) -> dict[str, Any]:
    keep_freed_memory()
    let_segments_grow(world.device)
    with ExitStack() as held:
        held.enter_context(share_of_cores(world.sharers))
        if world.watchdog is not None:  # a start may be slower than any step
            world.watchdog.timeout = max(world.watchdog.timeout, request.recipe.sync.timeout)
        keys = flatten(request.recipe.model_dump(mode="json"))
        world.require_same({key: value for key, value in keys if key not in PATH_KEYS}, SAME_COMMAND)
        setup = world.leader_first(partial(set_up, request, world, held))
        world.require_same(_facts(setup), SAME_COMMAND)
        setup = replace(setup, choices=agreed(setup.choices, world))
        with full_disk(request.out):
            history = _run(setup, world)
        summary = summarise(setup, world, history)
        world.gather(None)  # every trace is whole
        if world.leads:
            write_json(request.out / "summary.json", summary)
            _write_report(request.out)
        world.gather(None)  # no rank returns before the last checkpoint is on disk
    return summary


def _write_report(out: Path) -> None:
    """The model is saved by now, and a report that fails must not look like a run that did."""
    try:
        write_report(out, describe(run := read_run([out])), run)
    except LegatoError as error:
        log.warning(f"No report was written. {error}")


def _facts(setup: Setup) -> dict[str, Any]:
    """What ranks that see different files could disagree on."""
    return {
        "the training corpus's fingerprint": setup.train.fingerprint,
        "the validation corpus's fingerprint": setup.valid.fingerprint if setup.valid else None,
        "the derived columns": fingerprint(
            {name: column.settings for name, column in setup.task.columns().items()}
        ),
        "batch.seconds": setup.choices.batch_seconds,
    }


def _run(setup: Setup, world: World) -> History:
    recipe, task, folder = setup.recipe, setup.task, setup.folder
    precision = Precision(cast(Name, setup.choices.precision), world.device)
    if world.device.type == "cpu" and precision.name != "fp32":
        bound_kernel_cache()
    make_model = partial(publish, recipe.model, folder.model)
    with (
        closing(_updater(setup, world, precision)) as updater,
        closing(Checkpoints(folder.path / "checkpoints", recipe.checkpoint.keep, make_model)) as checkpoints,
    ):
        world.leader_first(lambda: checkpoints.set_aside_damaged() if world.leads else None)
        history = checkpoints.restore(task, updater.restore)
        world.require_same({"the step to resume from": history.step}, SAME_COMMAND)
        if world.watchdog is not None:
            world.watchdog.watch(lambda: (0, 0))
        world.copy_from_leader(chain(task.parameters(), updater.buffers()))
        if world.leads:
            remove_partial(folder.model)
            checkpoints.tidy(history)
        steps = range(history.step, recipe.train.length(setup.plan.steps_per_epoch))
        announce(setup, world, steps)
        if steps:
            _loop(setup, world, steps, updater, checkpoints, history)
    return history


def _updater(setup: Setup, world: World, precision: Precision) -> Updater:
    recipe, sync = setup.recipe, setup.recipe.sync
    common = setup.task, setup.terms, recipe.optimizer, precision, world, recipe.seed
    if sync.mode == "local" and world.ranks > 1:
        return LocalUpdater(*common, sync.every, sync.momentum)
    return Updater(*common, half=sync.mode == "half")


def _loop(
    setup: Setup, world: World, steps: range, updater: Updater, checkpoints: Checkpoints, history: History
) -> None:
    recipe, task, plan, path = setup.recipe, setup.task, setup.plan, setup.folder.path
    speed, graphs = recipe.speed, recipe.speed.uses_graphs(task, world, steps.stop)
    supply = _supply(setup, world, history, graphs)
    updater.accelerator = Accelerator(graphs)
    if speed.compile is True or (speed.compile == "auto" and history.compiled):
        updater.accelerator.start_compiling()
    scorer = None if setup.valid is None else Scorer(task, setup.valid, world, supply.fits)
    validate = recipe.valid.every or plan.steps_per_epoch
    every = Intervals(recipe.log.every, validate, recipe.checkpoint.every, recipe.valid.share)
    with ExitStack() as held:
        logbook = held.enter_context(closing(Logbook(path, history.step))) if world.leads else None
        bar = held.enter_context(Bar("Step", steps.stop, steps.start))
        clock = cuda_clock(world.device)
        facts = {"ranks": world.ranks, "device": setup.choices.device, "threads": torch.get_num_threads()}
        facts["gbit"] = gbit = link.measure_gbit(world, updater.gradient_bytes) if world.ranks > 1 else None
        facts |= {"torch": str(torch.__version__), "gradient_bytes": updater.gradient_bytes}
        if world.local_rank == 0:
            held.enter_context(closing(Meter(path / "trace" / f"machine-{world.rank}.jsonl", os.getpid())))
        with closing(Recorder(rank_file(path / "trace", world.rank), world.rank, clock, **facts)) as recorder:
            monitor = Monitor(history, recorder, bar, logbook, plan.steps_per_epoch)
            if world.watchdog is not None:
                world.watchdog.timeout = recipe.sync.timeout
                world.watchdog.watch(lambda: (recorder.step, recorder.ticks))
            Loop(
                supply=supply,
                steps=steps,
                gbit=gbit,
                updater=updater,
                schedule=recipe.schedule,
                scorer=scorer,
                checkpoints=checkpoints,
                monitor=monitor,
                skips=Skips(updater, supply, world, steps.stop),
                recorder=recorder,
                history=history,
                every=every,
                kept_best=recipe.checkpoint.best,
                world=world,
                may_compile=speed.compile == "auto" and hot.has(task, "block"),
            ).run()
        monitor.tick()


def _supply(setup: Setup, world: World, history: History, graphs: bool) -> Supply:
    make_feed = partial(
        Feed,
        setup.train,
        setup.plan,
        rank=world.rank,
        ranks=world.ranks,
        device=world.device,
        columns=setup.task.columns(),
        time=setup.task.time,
        surroundings=setup.surroundings,
    )
    lowered = history.budgets.get(setup.choices.device, math.inf)
    budget = min(world.gather(min(setup.choices.memory_bytes, lowered)))
    shapes = setup.recipe.speed.shapes or (USUAL_SHAPES if graphs else None)
    return Supply(setup.task, setup.plan, world.ranks, make_feed, budget, shapes, graphs)
