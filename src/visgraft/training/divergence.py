"""Tells from a run's losses that it has diverged, though they stayed finite."""

from pathlib import Path

from visgraft.core.console import log
from visgraft.core.errors import RunError
from visgraft.core.figures import figure
from visgraft.core.files import write_text
from visgraft.runs.saved_model import DIVERGED
from visgraft.training.reporting import read_curves

# Times the first loss, or times 1 where that is less, as it is after a head was fitted.
_JUMP, _EXPLOSION = 10, 100
# Of the first loss: a model that ends above this has not come back from an explosion.
_RECOVERED = 0.75


def require_no_divergence(folder: Path, model_step: int) -> None:
    """Raise if the training loss shot up, and the last model or that of `model_step` shows it.

    If the model that is kept is a sound one from before, it only warns.
    Either sign alone has other causes: a bad batch, or a validation image with a wild target.
    """
    curves = read_curves(folder / "metrics.jsonl", {})
    if "loss" not in curves or "val_loss" not in curves:
        return
    (steps, losses), (validated, val_losses) = curves["loss"], curves["val_loss"]
    first, peak, scale = losses[0], max(losses), max(losses[0], 1.0)
    kept = dict(zip(validated, val_losses, strict=True)).get(model_step, 0.0)
    end = max(val_losses[-1], kept)
    if not (
        (peak > _EXPLOSION * scale and end > _RECOVERED * first) or (peak > _JUMP * scale and end > _EXPLOSION * scale)
    ):
        return
    onset = next(step for step, loss in zip(steps, losses, strict=True) if loss > _JUMP * scale)
    what = (
        f"the run diverged at step {onset:.0f}: its loss went from {figure(first)} to {peak:.3g}, and it ends with a "
        f"validation loss of {end:.3g}."
    )
    fix = "Start again in a new --out with a lower --lr, or with --set optim.clip=1."
    if model_step >= onset or kept > _JUMP * scale:
        message = f"{what} No model file was written. {fix}"
        write_text(folder / DIVERGED, message + "\n")
        raise RunError(message)
    log.warning("%s The model is from before that. %s", what, fix)
