"""One optimiser step, on one process or many."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from visgraft.config.schema import Config
from visgraft.core.batch import Batch
from visgraft.core.products import quick_products
from visgraft.core.rng import derive_seed
from visgraft.core.world import World
from visgraft.models.folding import Pair, folded
from visgraft.tasks.own_code import OwnCodeError, raise_on_every_rank
from visgraft.tasks.task import Objective
from visgraft.training.distributed import synchronised
from visgraft.training.ema import Ema
from visgraft.training.optimizers import build_optimizer, match_state_layout


def _hold_for_one_value(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    """One value a channel has no variance."""
    if inputs[0].numel() == inputs[0].shape[1]:
        layer.training = False


class Stepper:
    """Owns what changes with each step: the model, its average, the optimiser and the loss scale.

    `schedule` gives the share of the peak learning rate at a step. `module` is what a batch is given to: the model,
    unless it is set to a part of it before `wrap`.
    """

    def __init__(
        self,
        model: nn.Module,
        objective: Objective[Any],
        config: Config,
        world: World,
        schedule: Callable[[int], float],
    ) -> None:
        self.model = self.module = model
        self.optimizer = build_optimizer(model, config.optim)
        self.ema = None if config.optim.ema is None else Ema(model, config.optim.ema)
        self._scaler = torch.amp.GradScaler(world.device.type, enabled=world.precision == "fp16")
        self._objective, self._settings, self._world, self._schedule = objective, config.optim, world, schedule
        self._norms = [layer for layer in model.modules() if isinstance(layer, _BatchNorm)]
        self._holds_norms = config.model.batchnorm == "hold"
        self._batch_size = config.batch_size or 1
        self._has_lone_images = self._batch_size <= world.size * config.optim.accumulate
        if self._has_lone_images and not self._holds_norms:
            for layer in self._norms:
                layer.register_forward_pre_hook(_hold_for_one_value)
        self._compiles = config.compile
        self._forward: nn.Module = model
        self._folds: list[Pair] = []
        self._failure: OwnCodeError | None = None
        self._spare_buffers: list[torch.Tensor] = []

    @property
    def evaluated(self) -> nn.Module:
        """The model that is validated and saved."""
        return self.ema.module if self.ema else self.model

    @property
    def learning_rate(self) -> float:
        return self.optimizer.param_groups[0]["lr"]

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
            "ema": self.ema.module.state_dict() if self.ema else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        match_state_layout(self.optimizer)
        if state["scaler"]:  # It is empty if the run began on a device that needed none.
            self._scaler.load_state_dict(state["scaler"])
        if self.ema:
            self.ema.module.load_state_dict(state["ema"])

    def wrap(self) -> None:
        """Call before the first step and after each unfreeze: DDP fixes what it synchronises when it wraps."""
        self._forward = self.module  # The old wrapper must take its hooks with it first.
        if self._compiles:
            self._forward = torch.compile(self.module)  # type: ignore[assignment]
        else:
            self._folds = self._objective.foldable(self.model, self._world.device, frozen_only=True)
        if self._world.size > 1:
            self._forward = synchronised(self._forward, self._world.device)

    def share_buffers(self) -> None:
        """Give every rank the statistics of rank 0, so that all validate the model that will be saved."""
        if self._world.size > 1:
            for buffer in self.evaluated.buffers():
                torch.distributed.broadcast(buffer, src=0)

    def step(self, step: int, batch: Batch, global_count: int) -> torch.Tensor:
        """Take step number `step`, from 0. Returns this rank's share of the mean loss, without waiting for it."""
        world, settings = self._world, self._settings
        # Dropout is keyed like every other draw, so nothing that ran before can shift it.
        torch.manual_seed(derive_seed(world.seed, step, f"model/{world.rank}"))
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak_lr"] * self._schedule(step)

        totals = self._objective.totals(batch, global_count, world)
        batch = batch.to(world.device, non_blocking=True)
        total = torch.zeros((), device=world.device)
        # Several ranks also run their empty parts, which draw random numbers, so a short batch keeps its count.
        parts = min(settings.accumulate, self._batch_size if world.size > 1 else global_count)
        with self._undoing_a_failure() if self._objective.own.is_in_a_step else nullcontext():
            for position in range(parts):
                part = batch.part(position, parts)
                if len(part) or world.size > 1:
                    total += self._add_gradients(part, totals, global_count, synchronise=position == parts - 1)

        if settings.clip is not None:
            self._scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), settings.clip)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        self.optimizer.zero_grad()
        if self.ema:
            self.ema.update(step + 1)
        return total

    @contextmanager
    def _undoing_a_failure(self) -> Iterator[None]:
        """An error in the user's code leaves the model as it was before the step, so that it can be saved."""
        buffers = list(self.model.buffers())
        self._spare_buffers = self._spare_buffers or [each.clone() for each in buffers]
        if buffers:
            torch._foreach_copy_(self._spare_buffers, buffers)
        try:
            yield
            raise_on_every_rank(self._failure, self._world)
        except OwnCodeError:
            self.optimizer.zero_grad()
            if buffers:
                torch._foreach_copy_(list(self.model.buffers()), self._spare_buffers)
            raise

    def _add_gradients(self, part: Batch, totals: tuple[float, ...], count: int, synchronise: bool) -> torch.Tensor:
        objective, share = self._objective, 1.0
        if not len(part):
            # The other ranks wait for this one's gradients, so it sends zeros.
            part, share = self._objective.blank_batch(part), 0.0
        self.model.train()
        # One image's statistics are unlike those of a batch, so they count only in a run that has no others.
        if self._holds_norms or not share or (len(part) == 1 and not self._has_lone_images):
            for layer in self._norms:
                layer.training = False
        forward = self._forward
        with forward.no_sync() if isinstance(forward, DistributedDataParallel) and not synchronise else nullcontext():
            # The compiler picks its own kernels, and a head on cached features has no large products.
            products = nullcontext() if self._compiles or part.features else quick_products(self._world.device)
            # Other ranks would be waiting for gradients, and could not join in a save.
            guard = objective.own.around_the_model() if self._world.size == 1 else nullcontext()
            loss, has_own_loss = None, objective.own.loss is not None and share
            with folded(self._folds), self._world.autocast(), products, guard:
                outputs = objective.outputs(forward, part)
                if not has_own_loss:
                    loss = objective.loss(outputs, part, totals) * share
            if loss is None:
                loss = self._own_loss(outputs, part, totals) * (len(part) / count)
            # DDP averages over ranks where a sum is due.
            self._scaler.scale(loss * self._world.size).backward()
        return loss.detach()

    def _own_loss(self, outputs: object, part: Batch, totals: tuple[float, ...]) -> torch.Tensor:
        objective = self._objective
        try:
            return objective.own.mean_loss(objective.for_own_loss(outputs, part), part)
        except OwnCodeError as error:
            # The other ranks wait for this one's gradients before they can hear of it.
            self._failure = self._failure or error
            return objective.loss(outputs, part, totals)
