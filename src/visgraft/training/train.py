"""`visgraft.train`: from data and settings to a finished run folder."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from visgraft.config.load import Source, save_config
from visgraft.config.request import Request, as_text, gather_request
from visgraft.config.schema import Config
from visgraft.core.console import log
from visgraft.core.device_faults import naming_device_faults
from visgraft.core.errors import ConfigError, RunError, WeightsError
from visgraft.core.figures import counted
from visgraft.core.files import PathLike, expanded, write_json
from visgraft.core.urls import without_secrets
from visgraft.core.world import World, noting_failure, setup
from visgraft.models.build import Graft
from visgraft.models.file import save_model
from visgraft.models.licenses import warn_of_license
from visgraft.runs.provenance import fingerprint_tensors, write_provenance
from visgraft.runs.record import RunRecord, drop_secrets, inspect_folder
from visgraft.runs.run import Run
from visgraft.tasks.table import task_named
from visgraft.training.assemble import assemble, graft
from visgraft.training.inputs import Inputs, open_inputs
from visgraft.training.loop import Loop
from visgraft.training.plan import RunPlan
from visgraft.training.reporting import write_run_report
from visgraft.weights.download import DownloadError
from visgraft.weights.plan import WeightPlan

_WEIGHT_PLAN = "weight_plan.json"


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
        task: "classify", "multilabel", "regress" or "detect". By default it is told from the data.
        format: Such as "folder" or "coco", where the data can be read in several ways.
        weights: A path, URL, "hf:org/name" or mapping of tensors; True for the model's own, False for none.
        image_size: A side, or (height, width). For a detector, the shorter side.
        config: A YAML or JSON file, or a mapping. Arguments override it, and `overrides` override both.
        overrides: Any setting by its dotted name, such as "optim.clip=1".
        trust_code: Let a model file that is given as `model` import the code that it names.
    """
    if isinstance(model, torch.nn.Module):
        raise ConfigError("model must be a name, so that the run can build it again. Register it in models.MODELS.")
    arguments = {
        "data.path": as_text(data), "data.val": as_text(val), "model.name": as_text(model) or model,
        "model.weights": as_text(weights), "model.pretrained": weights if isinstance(weights, bool) else None,
        "epochs": epochs, "batch_size": batch_size, "image_size": image_size, "optim.lr": lr, "seed": seed,
        "workers": workers, "device": None if device is None else str(device), "model.freeze": freeze,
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
            return _run(request, data, val, tensors, folder, trust_code)
        except torch.OutOfMemoryError as error:
            raise RunError(
                "the device ran out of memory. Free it and run the same command, or start again in a new --out with "
                "--set optim.accumulate=4, a smaller --batch-size or a smaller --image-size."
            ) from error


def _default_folder(settings: Config) -> Path:
    """runs/flowers for data in flowers/ or flowers.csv."""
    path = Path(settings.data.path or "run")
    return Path("runs", path.name if path.is_dir() else path.stem)


def _run(request: Request, data: Any, val: Any, tensors: Any, folder: Path, trust_code: bool) -> Result:
    """A new run asks its recipe what the request leaves open. A continued one reads its plan, and chooses nothing."""
    world = _setup(request.settings)
    record = world.on_main(lambda: inspect_folder(folder))
    stored = record and RunPlan.from_record(record)
    if stored:
        request = replace(request, settings=stored.continued_with(request, folder))
        world = _setup(request.settings)

    inputs = open_inputs(data, val, request.settings, world, record)
    task, metrics = inputs.task, None
    request = request.with_defaults({"task": task.name})
    if stored:
        stored.require_same_inputs(inputs.fingerprints, inputs.counts, folder)
        metrics = world.on_main(lambda: _finished_metrics(folder))
    # Weights of the user's own may have changed, and only loading them shows it.
    is_file = Path(request.settings.model.name or "").is_absolute()
    has_own_weights = tensors is not None or "model.weights" in request.given or is_file
    if metrics and not has_own_weights:
        return _already_finished(folder, metrics)

    if not stored:
        task.refuse_unusable(request.settings)
        request = task.recipe.choose_model(request, world, has_own_weights=tensors is not None)
    earlier = _stored_weight_plan(folder) if stored else None
    chosen = {} if stored else task.recipe.input_options(request, inputs.train)
    try:
        grafted = graft(request.settings, tensors, inputs, trust_code, earlier, chosen)
    except DownloadError as error:
        if has_own_weights or request.settings.model.weights is None:
            raise
        # The recipe chose these weights, so the user may not know how to do without them.
        raise DownloadError(
            f"{error} Give that with --weights FILE, or start from random weights with --set model.pretrained=false."
        ) from error
    if record and record.license:  # The card may have changed since, or be out of reach.
        grafted = replace(grafted, license=record.license)
    fingerprints = inputs.fingerprints | _model_fingerprints(grafted)
    # Random weights follow from the seed, but may round otherwise on another machine.
    if stored and request.settings.model.pretrained:
        stored.require_same_inputs(fingerprints, inputs.counts, folder)
    if metrics:
        return _already_finished(folder, metrics)
    if not stored:
        request = task.recipe.fill(request.with_defaults({"seed": world.seed}), grafted, inputs.train, world)

    plan = RunPlan(request.settings, request.given, fingerprints, inputs.counts, inputs.train.pixel_rules)
    loop = assemble(plan.settings, grafted, inputs, world)
    _describe(loop, grafted, inputs)
    with Run(folder, world=world, **plan.settings.checkpoint.model_dump()) as run:
        world.on_main(lambda: _open_folder(folder, record, plan, grafted, inputs, world))
        loop.finish(run)
        world.on_main(lambda: _write_results(folder, loop, inputs, grafted))
    return Result(folder, loop.best.metrics)


def _setup(settings: Config) -> World:
    return setup(settings.seed, settings.device, settings.precision)


def _already_finished(folder: Path, metrics: dict[str, Any]) -> Result:
    log.info("The run in %s is already finished. Use another --out to start a new one.", folder)
    return Result(folder, metrics)


def _stored_weight_plan(folder: Path) -> WeightPlan | None:
    with suppress(WeightsError):
        return WeightPlan.load(folder / _WEIGHT_PLAN)
    return None


def _model_fingerprints(grafted: Graft) -> dict[str, str]:
    """Of the tensors that were copied. Those that were drawn or computed may round otherwise on another machine."""
    made: set[str] = set()
    if grafted.plan is not None:
        made = {*grafted.plan.initialised, *(each.target for each in grafted.plan.entries if each.is_computed)}
    loaded = {name: value for name, value in grafted.module.state_dict().items() if name not in made}
    scaling = {name: torch.tensor(getattr(grafted.preprocessing, name)).float() for name in ("mean", "std")}
    return {"weights": fingerprint_tensors(loaded), "normalisation": fingerprint_tensors(scaling)}


def _describe(loop: Loop, grafted: Graft, inputs: Inputs) -> None:
    if grafted.plan is not None:
        log.info("%s", replace(grafted.plan, notes=()))  # Loading has shown the notes already.
        warn_of_license(grafted.license, grafted.plan.source)
    if unusual := inputs.train.pixel_rules.in_words():
        log.info("In these images, %s. The model keeps that rule.", unusual)
    world = loop.world
    log.info(
        "Training %s at %dx%d on %s, validating on %d: %s on %s%s (%s), seed %d.",
        loop.config.model.name, *grafted.preprocessing.size, counted(len(inputs.train), "image"), len(inputs.val),
        counted(loop.total_steps, "step"), f"{world.size} x " * (world.size > 1), world.device.type, world.precision,
        world.seed,
    )  # fmt: skip
    for entry in loop.config.model.unfreeze:
        if entry.epoch >= (loop.config.epochs or 0):
            log.warning(
                "model.unfreeze waits for %s to be done, but the run has %d, so %r stays frozen.",
                counted(entry.epoch, "epoch"), loop.config.epochs, entry.pattern,
            )  # fmt: skip
    if inputs.fingerprints["train"] == inputs.fingerprints["val"]:
        log.warning("the validation data is the training data, so its figures say nothing about new images.")


def _open_folder(
    folder: Path, found: RunRecord | None, plan: RunPlan, grafted: Graft, inputs: Inputs, world: World
) -> None:
    if inspect_folder(folder) != found:
        raise RunError(f"another command began a run in {folder} a moment ago. Use another --out.")
    if found is None:
        replace(plan.as_record(), formats=inputs.formats, license=grafted.license).write(folder)
    else:
        drop_secrets(folder, found)
    save_config(without_secrets(plan.settings.model_dump()), folder / "config.yaml")
    write_provenance(
        folder, seed=world.seed, fingerprints=plan.fingerprints, device=world.device, processes=world.size,
        save_diff=plan.settings.save_diff,
    )  # fmt: skip
    if grafted.plan is not None:
        grafted.plan.save(folder / _WEIGHT_PLAN, overwrite=True)


def _write_results(folder: Path, loop: Loop, inputs: Inputs, grafted: Graft) -> None:
    best = loop.best
    if best.step < loop.total_steps:
        log.info("Keeping the model of step %d, which did best.", best.step)
    for caution in inputs.task.presenter(loop.objective.spec).cautions(best.metrics, inputs.val):
        log.warning("%s", caution)
    save_model(loop.stepper.evaluated, loop.objective.spec, folder / "model.safetensors")
    write_run_report(folder, loop, inputs, grafted.plan)
    # The summary goes last, because it marks the run as finished.
    summary = {"steps": loop.total_steps, "metrics": best.metrics, "model_step": best.step}
    skipped = {"skipped": len(inputs.skipped), "skipped_images": [asdict(each) for each in inputs.skipped]}
    write_json(folder / "summary.json", summary | skipped)


def _finished_metrics(folder: Path) -> dict[str, Any] | None:
    """None unless both results are there. A lost one is made again from the last checkpoint."""
    try:
        metrics = json.loads((folder / "summary.json").read_text(encoding="utf-8", errors="surrogateescape"))["metrics"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return metrics if (folder / "model.safetensors").exists() else None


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
