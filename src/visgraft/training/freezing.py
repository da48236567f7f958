"""Which layers train in which epoch. It follows from the settings alone, so a resumed run needs no history of it."""

from torch import nn

from visgraft.config.schema import ModelSettings
from visgraft.core.errors import ConfigError
from visgraft.models.freeze import freeze, freeze_stages, matching_parameters, unfreeze


class FreezeSchedule:
    """Freezes `model` when made, and checks every pattern then, not hours later when its epoch comes."""

    def __init__(self, model: nn.Module, settings: ModelSettings) -> None:
        self._model = model
        self._pending = sorted(settings.unfreeze, key=lambda entry: entry.epoch)
        if settings.freeze:
            freeze(model, settings.freeze)
        if settings.freeze_stages is not None:
            freeze_stages(model, settings.freeze_stages)
        parameters = dict(model.named_parameters())
        frozen = {name for name, parameter in parameters.items() if not parameter.requires_grad}
        for entry in self._pending:
            if frozen.isdisjoint(matching_parameters(model, entry.pattern)):
                raise ConfigError(
                    f"model.unfreeze names {entry.pattern!r}, but none of that is frozen. Freeze it with --freeze."
                )
        self.advance_to(0)
        if not any(parameter.requires_grad for parameter in parameters.values()):
            raise ConfigError("every parameter is frozen, so there is nothing to train. Use a narrower --freeze.")

    def advance_to(self, epoch: int) -> bool:
        """Unfreeze whatever is due once `epoch` epochs are done. True if anything was."""
        due = [entry.pattern for entry in self._pending if entry.epoch <= epoch]
        del self._pending[: len(due)]
        if due:
            unfreeze(self._model, due)
        return bool(due)
