"""`visgraft.train`: from data and settings to a finished run folder."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch

from visgraft.config.load import Source
from visgraft.config.request import Request, as_text, gather_request
from visgraft.config.schema import Config
from visgraft.core.console import log
from visgraft.core.device_faults import is_out_of_memory, naming_device_faults
from visgraft.core.errors import ConfigError, RunError, first_few
from visgraft.core.files import PathLike, expanded
from visgraft.core.modules import unwrap
from visgraft.core.world import World, noting_failure, setup
from visgraft.data.watched import DataChangedError
from visgraft.models.build import Graft
from visgraft.models.given import lent, name_for
from visgraft.runs.record import RunRecord, inspect_folder
from visgraft.runs.saved_model import MODEL_FILE
from visgraft.tasks.own_code import Loss, Observer, OwnCode, OwnCodeError, OwnMetrics
from visgraft.tasks.table import task_named
from visgraft.training.assemble import use_bf16
from visgraft.training.clock import Clock, starting_time
from visgraft.training.data_changes import DataHistory, reconcile
from visgraft.training.fine_tune import FineTune
from visgraft.training.finished import clear_start, finished_metrics, saved_step
from visgraft.training.flips import with_tested_flip
from visgraft.training.inputs import Inputs, open_inputs
from visgraft.training.ladder.climb import Ladder
from visgraft.training.ladder.dense import DenseLadder
from visgraft.training.ladder.models import copied
from visgraft.training.losses import GIVEN_LOSS, own_loss
from visgraft.training.own_checks import own_fingerprints, require_same_code, require_usable
from visgraft.training.plan import OtherInputsError, OtherSettingsError, RunPlan
from visgraft.training.program import Program
from visgraft.training.result import Result
from visgraft.training.run_files import TrainingRun, announce, open_folder, write_results
from visgraft.training.start import (
    description,
    first_model,
    has_own_weights,
    known_before,
    model_fingerprints,
    resized_model,
    same_model,
)
from visgraft.weights.read import open_checkpoint


@dataclass(frozen=True)
class _Job:
    """What a call gives beside its settings. The first three may be the user's live objects."""

    data: Any
    val: Any
    tensors: Any
    folder: Path
    trust_code: bool
    started: float
    own: OwnCode


def train(
    data: Any = None,
    model: PathLike | torch.nn.Module | None = None,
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
    loss: Loss | None = None,
    metrics: OwnMetrics | None = None,
    observe: Observer | None = None,
) -> Result:
    """Fine-tune a model on `data`, or continue the run in `out`. The arguments are those of `visgraft train`.

    Args:
        data, val: Whatever `open_dataset` takes.
        model: A name, a finished run to go on from, or a module of your own, which is trained in place.
        task: "classify", "multilabel", "regress", "detect" or "segment". By default it is told from the data.
        format: Such as "folder" or "coco", where the data can be read in several ways.
        weights: A path, URL, "hf:org/name" or mapping of tensors; True for the model's own, False for none.
        time_limit: Seconds, or text such as "10m". The run is planned to end by then.
        image_size: A side, or (height, width). For a detector from transformers, the shorter side.
        config: A YAML or JSON file, or a mapping. Arguments override it, and `overrides` override both.
        overrides: Any setting by its dotted name, such as "optim.clip=1".
        trust_code: Let a model file that is given as `model` import the code that it names.
        loss: From `(outputs, batch)`, the mean loss of that batch.
        metrics: By name, functions from `(predicted, truth)` of the whole validation set to a number.
        observe: Gets each line of metrics.jsonl as a dict. If it returns True, the run ends with its best model.
    """
    started = starting_time()
    module = unwrap(model) if isinstance(model, torch.nn.Module) else None
    arguments = {
        "data.path": as_text(data), "data.val": as_text(val),
        "model.name": as_text(model) or model if module is None else name_for(module),
        "model.weights": as_text(weights), "model.pretrained": weights if isinstance(weights, bool) else None,
        "epochs": epochs, "batch_size": batch_size, "image_size": image_size, "optim.lr": lr, "seed": seed,
        "workers": workers, "device": None if device is None else str(device), "model.freeze": freeze,
        "time_limit": time_limit.total_seconds() if isinstance(time_limit, timedelta) else time_limit,
        "task": task, "data.format": format, "optim.loss": None if loss is None else GIVEN_LOSS,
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
    job = _Job(data, val, tensors, folder, trust_code, started, OwnCode(module, loss, metrics or {}, observe))
    with (
        _deterministic(settings.deterministic), torch.enable_grad(), noting_failure(), naming_device_faults(),
        lent(module),
    ):  # fmt: skip
        try:
            return _run(request, job)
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
        except OwnCodeError as error:
            failure = error.__cause__ or error
            break
    raise failure  # Out here, it keeps its own traceback alone.


def _with_own_code(inputs: Inputs, request: Request, job: _Job, world: World) -> Inputs:
    require_usable(job.own, inputs.task)
    if (module := job.own.module) is not None and world.size > 1:
        # Each rank has built its own, perhaps before any seed was set.
        module.load_state_dict(world.on_main(lambda: copied(module.state_dict())))
    return replace(inputs, own=replace(job.own, loss=own_loss(job.own.loss, request, inputs.task, world)))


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
    inputs, task = _with_own_code(inputs, request, job, world), inputs.task
    if request.settings.optim.schedule not in (None, "cosine"):
        request = request.with_defaults({"optim.warmup": 0.0})
    request = request.with_defaults({"task": task.name})
    task.refuse_unusable(request.settings)
    request = task.recipe.choose_model(request, inputs.train, world, has_own_weights=job.tensors is not None)
    grafted = first_model(request, job.tensors, inputs, job.trust_code)
    inputs = inputs.without_overlap(world.on_main(lambda: known_before(request.settings, grafted, inputs)), world)
    fingerprints = inputs.fingerprints | model_fingerprints(grafted)
    request = task.recipe.fill(request.with_defaults({"seed": world.seed}), grafted, inputs.train, world)
    use_bf16(request.settings, world)
    fingerprints |= own_fingerprints(request.settings, grafted, inputs, world)
    request = with_tested_flip(request, grafted, inputs, world)

    plan = RunPlan(request.settings, request.given, fingerprints, inputs.counts, inputs.train.pixel_rules)
    record = replace(
        plan.as_record(), formats=inputs.formats, license=grafted.license, model=description(grafted, inputs)
    )
    program = _program(plan.settings, grafted, inputs, job, world)
    if replaced:
        world.on_main(lambda: clear_start(job.folder))
    return _finish(job, plan, program, world, grafted, inputs, DataHistory(), replaced, record)


def _continue(request: Request, job: _Job, record: RunRecord, seen: list[dict[str, str]], *, is_saved: bool) -> Result:
    """A continued run reads its plan, and chooses nothing."""
    folder, stored = job.folder, RunPlan.from_record(record)
    request = replace(request, settings=stored.continued_with(request, folder))
    world = _setup(request.settings)
    inputs = open_inputs(job.data, job.val, request.settings, world, record, folder)
    seen.append(inputs.fingerprints)
    request = request.with_defaults({"task": inputs.task.name})
    metrics = world.on_main(lambda: finished_metrics(folder))
    accepts = request.settings.data.on_change == "accept" and is_saved
    inputs, history = reconcile(inputs, record, folder, world, accepts=accepts, is_finished=bool(metrics))
    inputs = _with_own_code(inputs, request, job, world)
    if metrics and not has_own_weights(request, job.tensors) and not inputs.own.is_in_a_step:
        return _already_finished(job, metrics)

    grafted, fingerprints = same_model(request, job.tensors, inputs, job.trust_code, folder, record, is_saved)
    # Random weights follow from the seed, but may round otherwise on another machine.
    if request.settings.model.pretrained:
        stored.require_same_weights(fingerprints, folder)
    of_code = own_fingerprints(request.settings, grafted, inputs, world)
    has_same_data = inputs.fingerprints["train"] == stored.fingerprints["train"]
    require_same_code(of_code, stored.fingerprints, folder, has_same_data=has_same_data)
    if metrics:
        if grafted.is_live:
            grafted.module.load_state_dict(open_checkpoint(folder / MODEL_FILE).tensors)
        return _already_finished(job, metrics)
    fingerprints = {**stored.fingerprints, **inputs.fingerprints, **fingerprints}
    plan = replace(stored, settings=request.settings, given=request.given, fingerprints=fingerprints)
    use_bf16(plan.settings, world)
    earlier = world.on_main(lambda: known_before(plan.settings, grafted, inputs, folder))
    inputs = inputs.without_overlap(earlier, world, record.format_version)
    program = _program(plan.settings, grafted, inputs, job, world)
    return _finish(job, plan, program, world, grafted, inputs, history, record, None)


def _program(config: Config, grafted: Graft, inputs: Inputs, job: _Job, world: World) -> Program:
    clock = Clock(config.time_limit, job.started, world)
    if not config.stages:
        return FineTune(config, grafted, inputs, clock)
    if inputs.task.is_dense:
        return DenseLadder(config, grafted, inputs, clock)
    return Ladder(config, grafted, inputs, clock, partial(resized_model, config, job.tensors, inputs, job.trust_code))


def _finish(
    job: _Job, plan: RunPlan, program: Program, world: World, grafted: Graft, inputs: Inputs,
    history: DataHistory, found: RunRecord | None, new: RunRecord | None,
) -> Result:  # fmt: skip
    """Train to the end. `found` is the record that the folder held at the start, and `new` the one to write."""
    folder = job.folder

    def on_resume(step: int) -> bool:
        world.on_main(lambda: history.write(folder, inputs, step))
        return history.has_changed

    announce(program, grafted, inputs, world)
    with TrainingRun(folder, inputs.trained_on, world=world, **plan.settings.checkpoint.model_dump()) as run:
        world.on_main(lambda: open_folder(folder, found, new, plan, grafted, world))
        outcome = program.finish(run, on_resume)
        world.on_main(lambda: write_results(folder, plan, outcome, inputs, grafted, world.seed, job.started))
    return Result(folder, outcome.metrics)


def _setup(settings: Config) -> World:
    return setup(settings.seed, settings.device, settings.precision)


def _already_finished(job: _Job, metrics: dict[str, Any]) -> Result:
    folder = job.folder
    if new := job.own.metrics.keys() - metrics.keys():
        log.warning("the run has ended without the metrics %s, so its result lacks them.", first_few(sorted(new)))
    log.info("The run in %s is already finished. Use another --out to start a new one.", folder)
    return Result(folder, metrics)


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
