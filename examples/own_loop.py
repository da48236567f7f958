"""A hand-written loop that resumes exactly. Kill it at any moment, then start it again: python own_loop.py FOLDER"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import visgraft

world = visgraft.setup(seed=0)
run = visgraft.Run(sys.argv[1], every_steps=10)

images = torch.randn(512, 3, 16, 16)
dataset = TensorDataset(images, images.mean((2, 3)).argmax(1))  # Which channel is the brightest?
sampler = visgraft.Sampler(dataset, 32, seed=world.seed, rank=world.rank, world_size=world.size)
loader = DataLoader(dataset, batch_sampler=sampler)
epochs = 20

features = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
model = nn.Sequential(*features, nn.Dropout(0.1), nn.Linear(16, 3)).to(world.device)
if world.size > 1:
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=epochs * sampler.steps_per_epoch)
scaler = torch.amp.GradScaler(world.device.type, enabled=world.precision == "fp16")

state = {"model": model, "optimizer": optimizer, "schedule": schedule, "scaler": scaler}
step = run.resume(**state)
with visgraft.runs.StopRequest() as stop:
    while step < epochs * sampler.steps_per_epoch:
        sampler.set_epoch(*divmod(step, sampler.steps_per_epoch))
        for inputs, labels in loader:
            with world.autocast():
                loss = nn.functional.cross_entropy(model(inputs.to(world.device)), labels.to(world.device))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            step += 1
            run.log(step, loss=loss)
            stopping = world.any(stop.signal)
            if stopping or run.due(step):
                run.save(step, **state)
            if stopping:
                sys.exit(f"Stopped at step {step}.")
run.save(step, **state)
