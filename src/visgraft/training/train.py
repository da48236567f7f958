"""`visgraft.train`: from data and settings to a finished run folder."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from visgraft.config.load import Source, save_config
from visgraft.config.request import Request, as_text, gather_request
from visgraft.config.schema import Config
from visgraft.core.console import log
from visgraft.core.device_faults import is_out_of_memory, naming_device_faults
from visgraft.core.errors import ConfigError, RunError
from visgraft.core.figures import counted
from visgraft.core.files import PathLike, expanded
from visgraft.core.urls import without_secrets
from visgraft.core.world import World, noting_failure, setup
from visgraft.data.inventory import warn_of_twins
from visgraft.data.watched import DataChangedError
from visgraft.models.build import Graft
from visgraft.models.file import write_model
from visgraft.models.licenses import warn_of_license
from visgraft.runs.provenance import write_provenance
from visgraft.runs.record import RunRecord, drop_secrets, inspect_folder
from visgraft.runs.run import Run
from visgraft.runs.saved_model import MODEL_FILE
from visgraft.tasks.table import task_named
from visgraft.training.assemble import use_bf16
from visgraft.training.clock import Clock, starting_time
from visgraft.training.data_changes import DataHistory, reconcile
from visgraft.training.divergence import require_no_divergence
from visgraft.training.fine_tune import FineTune
from visgraft.training.flips import with_tested_flip
from visgraft.training.inputs import Inputs, open_inputs
from visgraft.training.ladder.climb import Ladder
from visgraft.training.ladder.dense import DenseLadder
from visgraft.training.plan import OtherInputsError, OtherSettingsError, RunPlan
from visgraft.training.program import Outcome, Program
from visgraft.training.reporting import write_run_report
from visgraft.training.results import clear_start, finished_metrics, mark_finished, saved_step
from visgraft.training.start import (
    WEIGHT_PLAN,
    description,
    first_model,
    has_own_weights,
    inherited_images,
    model_fingerprints,
    resized_model,
    same_model,
)


@dataclass(frozen=True)
class _Job:
    """What a call gives beside its settings. The first three may be the user's live objects."""

    data: Any
    val: Any
    tensors: Any
    folder: Path
    trust_code: bool
    started: float


@dataclass(frozen=True)
class Result:
    """A finished run: its folder, and the validation metrics of the model in it."""

    folder: Path
    metrics: dict[str, Any]


def train(
    data: Any = None,
    model: PathLike | None = None,
    *,
    task: str | None = None,
    format: str | None = None,
    weights: Any = None,
    out: PathLike | None = None,
    config: Source = None,
    val: Any = None,
    time_limit: float | str | timedelta | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    image_size: int | Sequence[int] | str | None = None,
    lr: float | None = None,
    seed: int | None = None,
    workers: int | None = None,
    device: str | torch.device | None = None,
    freeze: str | Sequence[str] | None = None,
    overrides: Iterable[str] = (),
    trust_code: bool = False,
) -> Result:
    """Fine-tune a model on `data`, or continue the run in `out`. The arguments are those of `visgraft train`.

    Args:
        data, val: Whatever `open_dataset` takes.
        task: "classify", "multilabel", "regress", "detect" or "segment". By default it is told from the data.
        format: Such as "folder" or "coco", where the data can be read in several ways.
        weights: A path, URL, "hf:org/name" or mapping of tensors; True for the model's own, False for none.
        time_limit: Seconds, or text such as "10m". The run is planned to end by then.
        image_size: A side, or (height, width). For a detector from transformers, the shorter side.
        config: A YAML or JSON file, or a mapping. Arguments override it, and `overrides` override both.
        overrides: Any setting by its dotted name, such as "optim.clip=1".
        trust_code: Let a model file that is given as `model` import the code that it names.
    """
    started = starting_time()
    if isinstance(model, torch.nn.Module):
        raise ConfigError("model must be a name, so that the run can build it again. Register it in models.MODELS.")
    arguments = {
        "data.path": as_text(data), "data.val": as_text(val), "model.name": as_text(model) or model,
        "model.weights": as_text(weights), "model.pretrained": weights if isinstance(weights, bool) else None,
        "epochs": epochs, "batch_size": batch_size, "image_size": image_size, "optim.lr": lr, "seed": seed,
        "workers": workers, "device": None if device is None else str(device), "model.freeze": freeze,
        "time_limit": time_limit.total_seconds() if isinstance(time_limit, timedelta) else time_limit,
        "task": task, "data.format": format,
    }  # fmt: skip
    tensors = None if isinstance(weights, bool) or as_text(weights) is not None else weights
    request = gather_request(config, arguments, overrides, has_tensors=tensors is not None)
    settings = request.settings
    if settings.task is not None:
        task_named(settings.task)
    data = settings.data.path if data is None or as_text(data) is not None else data
    val = settings.data.val if val is None or as_text(val) is not None else val
    if data is None:
        raise ConfigError("there is no data to train on. Give a folder of images, or `demo`.")
    folder = _default_folder(settings) if out is None else expanded(out)
    with _deterministic(settings.deterministic), torch.enable_grad(), noting_failure(), naming_device_faults():
        try:
            return _run(request, _Job(data, val, tensors, folder, trust_code, started))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise RunError(
                "the device ran out of memory. Free it and run the same command, or start again with "
                "--set optim.accumulate=4, a smaller --batch-size or a smaller --image-size. "
                "That takes a new --out only if a step was saved."
            ) from error


def _default_folder(settings: Config) -> Path:
    """runs/flowers for data in flowers/ or flowers.csv."""
    path = Path(settings.data.path or "run")
    return Path("runs", path.name if path.is_dir() else path.stem)


def _run(request: Request, job: _Job) -> Result:
    """Images that change under a run stop it at a saved step. It then starts again, which refuses or accepts them."""
    seen: list[dict[str, str]] = []
    while True:
        world = _setup(request.settings)
        try:
            return _start_or_continue(request, job, world, seen)
        except DataChangedError as error:
            # Ranks that have not heard of it cannot start again, and a check that finds nothing new never will.
            if not (world.size == 1 or error.is_shared) or not seen or seen[-1] in seen[:-1]:
                raise
            log.info("An image has changed since the run checked it, so it checks again.")


def _start_or_continue(request: Request, job: _Job, world: World, seen: list[dict[str, str]]) -> Result:
    record, saved = world.on_main(lambda: (inspect_folder(job.folder), saved_step(job.folder)))
    if record:
        try:
            return _continue(request, job, record, seen, is_saved=saved is not None)
        except (OtherSettingsError, OtherInputsError) as error:
            # Settings that fail at the first step, as by running out of memory, may do so after a head was fitted.
            if saved is not None and (saved or isinstance(error, OtherInputsError)):
                raise
        log.info("No step of the run in %s is saved, so this one takes its place.", job.folder)
    return _start(request, job, record, seen)


def _start(request: Request, job: _Job, replaced: RunRecord | None, seen: list[dict[str, str]]) -> Result:
    """A new run asks its recipe what the request leaves open."""
    world = _setup(request.settings)
    inputs = open_inputs(job.data, job.val, request.settings, world)
    seen.append(inputs.fingerprints)
    task = inputs.task
    request = request.with_defaults({"task": task.name})
    task.refuse_unusable(request.settings)
    request = task.recipe.choose_model(request, inputs.train, world, has_own_weights=job.tensors is not None)
    grafted = first_model(request, job.tensors, inputs, job.trust_code)
    fingerprints = inputs.fingerprints | model_fingerprints(grafted)
    request = task.recipe.fill(request.with_defaults({"seed": world.seed}), grafted, inputs.train, world)
    use_bf16(request.settings, world)
    request = with_tested_flip(request, grafted, inputs, world)

    plan = RunPlan(request.settings, request.given, fingerprints, inputs.counts, inputs.train.pixel_rules)
    record = replace(
        plan.as_record(), formats=inputs.formats, license=grafted.license, model=description(grafted, inputs)
    )
    program = _program(plan.settings, grafted, inputs, job, world)
    if replaced:
        world.on_main(lambda: clear_start(job.folder))
    return _finish(job.folder, plan, program, world, grafted, inputs, DataHistory(), replaced, record)


def _continue(request: Request, job: _Job, record: RunRecord, seen: list[dict[str, str]], *, is_saved: bool) -> Result:
    """A continued run reads its plan, and chooses nothing."""
    folder, stored = job.folder, RunPlan.from_record(record)
    request = replace(request, settings=stored.continued_with(request, folder))
    world = _setup(request.settings)
    inputs = open_inputs(job.data, job.val, request.settings, world, record)
    seen.append(inputs.fingerprints)
    request = request.with_defaults({"task": inputs.task.name})
    metrics = world.on_main(lambda: finished_metrics(folder))
    accepts = request.settings.data.on_change == "accept" and is_saved
    inputs, history = reconcile(inputs, record, folder, world, accepts=accepts, is_finished=bool(metrics))
    if metrics and not has_own_weights(request, job.tensors):
        return _already_finished(folder, metrics)

    grafted, fingerprints = same_model(request, job.tensors, inputs, job.trust_code, folder, record, is_saved)
    # Random weights follow from the seed, but may round otherwise on another machine.
    if request.settings.model.pretrained:
        stored.require_same_weights(fingerprints, folder)
    if metrics:
        return _already_finished(folder, metrics)
    fingerprints = {**stored.fingerprints, **inputs.fingerprints, **fingerprints}
    plan = replace(stored, settings=request.settings, given=request.given, fingerprints=fingerprints)
    use_bf16(plan.settings, world)
    program = _program(plan.settings, grafted, inputs, job, world)
    return _finish(folder, plan, program, world, grafted, inputs, history, record, None)


def _program(config: Config, grafted: Graft, inputs: Inputs, job: _Job, world: World) -> Program:
    clock = Clock(config.time_limit, job.started, world)
    if not config.stages:
        return FineTune(config, grafted, inputs, clock)
    if inputs.task.is_dense:
        return DenseLadder(config, grafted, inputs, clock)
    return Ladder(config, grafted, inputs, clock, partial(resized_model, config, job.tensors, inputs, job.trust_code))


def _finish(
    folder: Path, plan: RunPlan, program: Program, world: World, grafted: Graft, inputs: Inputs,
    history: DataHistory, found: RunRecord | None, new: RunRecord | None,
) -> Result:  # fmt: skip
    """Train to the end. `found` is the record that the folder held at the start, and `new` the one to write."""

    def on_resume(step: int) -> bool:
        world.on_main(lambda: history.write(folder, inputs, step, inherited))
        return history.has_changed

    _describe(program, grafted, inputs, world)
    inherited, (train, val) = inherited_images(plan.settings), inputs.checked
    if train.fingerprint == val.fingerprint:
        log.warning("the validation data is the training data, so its figures say nothing about new images.")
    else:
        trained = np.append(train.contents, inherited.ever) if inherited else train.contents
        warn_of_twins(val.dataset, val.contents, trained)
    with Run(folder, world=world, **plan.settings.checkpoint.model_dump()) as run:
        world.on_main(lambda: _open_folder(folder, found, new, plan, grafted, world))
        outcome = program.finish(run, on_resume)
        world.on_main(lambda: _write_results(folder, plan, outcome, inputs, grafted, world.seed))
    return Result(folder, outcome.metrics)


def _setup(settings: Config) -> World:
    return setup(settings.seed, settings.device, settings.precision)


def _already_finished(folder: Path, metrics: dict[str, Any]) -> Result:
    log.info("The run in %s is already finished. Use another --out to start a new one.", folder)
    return Result(folder, metrics)


def _describe(program: Program, grafted: Graft, inputs: Inputs, world: World) -> None:
    if grafted.plan is not None:
        log.info("%s", replace(grafted.plan, notes=()))  # Loading has shown the notes already.
        warn_of_license(grafted.license, grafted.plan.source)
    if unusual := inputs.train.pixel_rules.in_words():
        log.info("In these images, %s. The model keeps that rule.", unusual)
    log.info(
        "Training %s at %dx%d on %s, validating on %d: %s on %s%s (%s), seed %d.",
        program.config.model.name, *grafted.preprocessing.size, counted(len(inputs.train), "image"), len(inputs.val),
        program.extent, f"{world.size} x " * (world.size > 1), world.device.type, world.precision,
        world.seed,
    )  # fmt: skip
    for entry in program.config.model.unfreeze:
        if entry.epoch >= (program.config.epochs or 0):
            log.warning(
                "model.unfreeze waits for %s to be done, but the run has %d, so %r stays frozen.",
                counted(entry.epoch, "epoch"), program.config.epochs, entry.pattern,
            )  # fmt: skip


def _open_folder(
    folder: Path, found: RunRecord | None, new: RunRecord | None, plan: RunPlan, grafted: Graft, world: World
) -> None:
    if inspect_folder(folder) != found:
        raise RunError(f"another command began a run in {folder} a moment ago. Use another --out.")
    if new:
        new.write(folder)
    elif found:
        drop_secrets(folder, found)
    save_config(without_secrets(plan.settings.model_dump()), folder / "config.yaml")
    write_provenance(
        folder, seed=world.seed, fingerprints=plan.fingerprints, device=world.device, processes=world.size,
        save_diff=plan.settings.save_diff,
    )  # fmt: skip
    if grafted.plan is not None:
        grafted.plan.save(folder / WEIGHT_PLAN, overwrite=True)


def _write_results(folder: Path, plan: RunPlan, outcome: Outcome, inputs: Inputs, grafted: Graft, seed: int) -> None:
    require_no_divergence(folder, outcome.model.step)
    if (spec := inputs.task.presenter(outcome.spec).settled(outcome.predictions, inputs.val)) != outcome.spec:
        outcome = replace(outcome, spec=spec, model=replace(outcome.model, metadata=spec.to_metadata()))
    model = outcome.model
    for caution in inputs.task.presenter(outcome.spec).cautions(outcome.metrics, inputs.val):
        log.warning("%s", caution)
    write_model(model.weights, model.metadata, folder / MODEL_FILE)
    write_run_report(folder, plan.settings, outcome, inputs, grafted.plan)
    summary = {"steps": outcome.steps, "metrics": outcome.metrics, "model_step": model.step, **outcome.details}
    skipped = {"skipped": len(inputs.skipped), "skipped_images": [asdict(each) for each in inputs.skipped]}
    mark_finished(folder, model, summary | skipped, seed, keeps_checkpoints="checkpoint.keep" in plan.given)


@contextmanager
def _deterministic(enabled: bool) -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled()
    if enabled:
        # cuBLAS reads this when it starts, and is repeatable only with a fixed workspace.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        if enabled:
            torch.use_deterministic_algorithms(before)
