"""The model that a run starts from, and how a continued run knows it."""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from visgraft.config.request import Request, with_values
from visgraft.config.schema import Config
from visgraft.core.console import log, muted
from visgraft.core.errors import ModelError, WeightsError, first_few
from visgraft.core.files import expanded
from visgraft.core.urls import is_url
from visgraft.data.division import divide
from visgraft.data.inventory import Inventory, read_aloud
from visgraft.data.leaks.known import KnownImages
from visgraft.data.views import Joined
from visgraft.models.build import Graft
from visgraft.models.given import is_given
from visgraft.models.providers import construct, provider_of
from visgraft.models.spec import ModelSpec
from visgraft.runs.provenance import fingerprint_tensors
from visgraft.runs.record import RunRecord
from visgraft.runs.saved_model import MODEL_FILE
from visgraft.tasks.task import GraftOptions
from visgraft.training.assemble import graft
from visgraft.training.inputs import Inputs
from visgraft.weights.checksum import METADATA_KEY
from visgraft.weights.download import DownloadError
from visgraft.weights.plan import WeightPlan
from visgraft.weights.read import open_checkpoint
from visgraft.weights.sources import is_hub_id

WEIGHT_PLAN = "weight_plan.json"


def has_own_weights(request: Request, tensors: object) -> bool:
    """Weights of the user's own may have changed, and only loading them shows it."""
    return (
        tensors is not None or "model.weights" in request.given or Path(request.settings.model.name or "").is_absolute()
    )


def first_model(request: Request, tensors: object, inputs: Inputs, trust_code: bool) -> Graft:
    """For a run that starts."""
    grafted = _graft(
        request, tensors, inputs, trust_code, None, inputs.task.recipe.input_options(request, inputs.train)
    )
    # A buffer may hold infinity on purpose, as a mask does.
    broken = [name for name, each in grafted.module.named_parameters() if not each.isfinite().all()]
    broken += [name for name, each in grafted.module.named_buffers() if _is_broken(name, each)]
    if broken and grafted.plan is not None:
        raise WeightsError(
            f"{grafted.plan.source} gives values that are not finite to {first_few(broken)}. "
            "Use an earlier checkpoint, or leave those out with model.skip."
        )
    return grafted


def same_model(
    request: Request, tensors: object, inputs: Inputs, trust_code: bool, folder: Path, record: RunRecord, is_saved: bool
) -> tuple[Graft, dict[str, str]]:
    """For a run that goes on, with its fingerprints. If a checkpoint `is_saved`, the starting weights may be gone."""
    plan, model = _stored_plan(folder), request.settings.model
    absent = _absent(model.weights) or (_absent(model.name) if _is_a_path(model.name, record) else None)
    grafted, fingerprints = None, {}
    if not (absent and is_saved):
        try:
            grafted = _graft(request, tensors, inputs, trust_code, plan, {})
            fingerprints = model_fingerprints(grafted)
        except DownloadError:
            if not is_saved:
                raise
    if grafted is None:
        grafted = replace(_without_weights(request, inputs, trust_code, record), plan=plan)
        log.info(
            "The starting weights cannot be read from %s, but the run needs them no more.", absent or "the network"
        )
    # The licence on a model's card may have changed since, or be out of reach.
    return replace(grafted, license=record.license or grafted.license), fingerprints


def known_before(config: Config, grafted: Graft, inputs: Inputs, folder: Path | None = None) -> KnownImages:
    """The images that the starting model was trained on, and those that the run in `folder` has had so far."""
    if folder and (listed := Inventory.read(folder)) and listed.trained_on:
        return KnownImages.from_text(listed.trained_on, folder)
    if grafted.known and grafted.known.earlier.version == 1 and inputs.is_divided:
        return _as_the_first_release_divided(config, inputs)
    source = config.model.weights or (config.model.pretrained and config.model.name)
    if not source:
        return KnownImages()
    if is_url(source) or is_hub_id(source):
        # Only a model with classes to hand on is worth asking the network about again.
        file: str | Path | None = source if grafted.known else None
    elif (path := expanded(source)).is_dir() and not (path / MODEL_FILE).exists():
        return KnownImages.from_text(listed.trained_on if (listed := read_aloud(path)) else None, path)
    else:
        file = path / MODEL_FILE if path.is_dir() else path if path.suffix == ".safetensors" else None
    with suppress(WeightsError, ModelError):  # A run that goes on may have lost its starting weights.
        if file and (spec := ModelSpec.from_metadata(open_checkpoint(file).metadata, source)):
            return KnownImages.from_text(spec.trained_on, source)
    return KnownImages()


def _as_the_first_release_divided(config: Config, inputs: Inputs) -> KnownImages:
    """Its models list no images. Had one been trained on this data, it would have had these."""
    train, val = inputs.checked
    whole, found = Joined([train.dataset, val.dataset], train.dataset.source), train.found.then(val.found)
    trained = divide(whole, config.data.val_fraction, version=1)[0].indices
    if (trained >= len(train.dataset)).any():
        log.warning(
            "the starting model is of the first release, which put copies and shots of one object on both sides of its "
            "split. If it was trained on this data, the figures and the review will be too good: give --val new images."
        )
    return KnownImages.of(related=found.digests[trained[trained >= len(train.dataset)]])


def resized_model(config: Config, tensors: object, inputs: Inputs, trust_code: bool, size: tuple[int, int]) -> Graft:
    """The first model for another input size. Its weights have been checked already, and their notes shown."""
    settings = with_values(config, {"image_size": list(size), "model.check": False})
    with muted():
        return graft(settings, tensors, inputs, trust_code, None, {})


def description(grafted: Graft, inputs: Inputs) -> dict[str, object]:
    """For `RunRecord.model`."""
    spec = ModelSpec(
        model=grafted.name,
        options=grafted.options,
        task=inputs.task.name,
        classes=[],
        preprocessing=grafted.preprocessing,
    )
    return json.loads(spec.to_metadata()[METADATA_KEY])


def model_fingerprints(grafted: Graft) -> dict[str, str]:
    """Of the tensors that were copied. Those that were drawn or computed may round otherwise on another machine."""
    if is_given(grafted.name) and grafted.plan is None:
        return {}  # A checkpoint holds all its weights, which in the instance itself have changed since the start.
    module, made = grafted.module if grafted.backbone is None else grafted.backbone, set[str]()
    if grafted.plan is not None:
        made = {*grafted.plan.initialised, *(each.target for each in grafted.plan.entries if each.is_computed)}
    loaded = {name: value for name, value in module.state_dict().items() if name not in made}
    scaling = {name: torch.tensor(getattr(grafted.preprocessing, name)).float() for name in ("mean", "std")}
    return {"weights": fingerprint_tensors(loaded), "normalisation": fingerprint_tensors(scaling)}


def _graft(
    request: Request,
    tensors: object,
    inputs: Inputs,
    trust_code: bool,
    earlier: WeightPlan | None,
    chosen: GraftOptions,
) -> Graft:
    try:
        return graft(request.settings, tensors, inputs, trust_code, earlier, chosen)
    except DownloadError as error:
        if has_own_weights(request, tensors) or request.settings.model.weights is None:
            raise
        # The recipe chose these weights, so the user may not know how to do without them.
        raise DownloadError(
            f"{error} Give that with --weights FILE, or start from random weights with --set model.pretrained=false."
        ) from error


def _without_weights(request: Request, inputs: Inputs, trust_code: bool, record: RunRecord) -> Graft:
    if record.model and (spec := ModelSpec.from_metadata({METADATA_KEY: json.dumps(record.model)}, "run.json")):
        return Graft(construct(spec.model, spec.options), None, spec.preprocessing, spec.model, spec.options)
    # Version 1 describes no model, so it is built from the settings. That holds unless the weights had a say.
    model = request.settings.model
    bare = type(model)(name=model.name, options=model.options, pretrained=False)
    grafted = graft(with_values(request.settings, {"model": bare}), None, inputs, trust_code, None, {})
    if model_fingerprints(grafted)["normalisation"] != record.fingerprints.get("normalisation"):
        raise WeightsError(
            "the starting weights cannot be read, and this run of an earlier visgraft did not store the preprocessing "
            "that came with them. Put them back, or give their new place with --weights."
        )
    return grafted


def _is_a_path(name: str | None, record: RunRecord) -> bool:
    """A folder's bare name is stored as it was typed, while the record has the name of the model that it held."""
    if not name or Path(name).is_absolute():
        return bool(name)
    try:
        provider_of(name)
    except ModelError:
        return record.model is not None and record.model.get("model") != name
    return False


def _absent(source: str | None) -> str | None:
    is_path = source and not is_url(source) and not is_hub_id(source)
    return source if source and is_path and not os.path.exists(os.path.expanduser(source)) else None  # noqa: PTH110, PTH111


def _is_broken(name: str, buffer: torch.Tensor) -> bool:
    return bool((~buffer.isfinite() if name.endswith(("running_mean", "running_var")) else buffer.isnan()).any())


def _stored_plan(folder: Path) -> WeightPlan | None:
    with suppress(WeightsError):
        return WeightPlan.load(folder / WEIGHT_PLAN)
    return None
