"""Equal output as the test of a load. The benchmark of architecture pairs uses this too."""

import random

import torch
from torch import nn


def randomise(model, inputs=None, seed=0):
    """Make every tensor count: a fresh model's norms, biases and zeroed layers are all alike, and hide a mix-up."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.squeeze().dim() > 1:
                parameter.copy_(noise / parameter[0].numel() ** 0.5 if name.endswith("weight") else noise / 4)
            else:
                parameter.copy_(noise / 5 if name.endswith(("bias", "beta")) else 0.6 + noise / 10)
        norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
        model.eval()
        if norms and inputs is not None:
            for norm in norms:
                norm.train().momentum = 1.0
            model(inputs)
        for norm in norms:
            # A channel that happens to be still would blow rounding errors up.
            norm.running_var += 0.1 + torch.rand(norm.num_features, generator=generator) / 10
    return model.eval()


def shuffled(model, seed=0):
    """The model's tensors with their order lost."""
    items = list(model.state_dict().items())
    random.Random(seed).shuffle(items)
    return dict(items)


def images(size=32, count=2, channels=3):
    return torch.randn(count, channels, size, size, generator=torch.Generator().manual_seed(1))


def output(model, inputs):
    with torch.no_grad():
        result = model.eval()(inputs)
    return result if isinstance(result, torch.Tensor) else result[0]


def error(model, reference, inputs):
    return (output(model, inputs) - output(reference, inputs)).abs().max().item()
