"""PyTorch's forms of the models in tests/fixtures/keras and tests/fixtures/flax, under names of their own."""

import torch
from torch import nn


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class ChannelsLast(nn.Module):
    def forward(self, x):
        return x.permute(0, 2, 3, 1)


def classifier(flatten):
    hidden = [layer for width in (24, 7, 7) for layer in (nn.Linear(width, 7), nn.Tanh())]
    return nn.MaxPool2d((8, 12)), flatten or nn.Flatten(), *hidden, nn.Linear(7, 5)


def keras_convnet(flatten=None, norm=True):
    return nn.Sequential(
        nn.Conv2d(3, 6, 3, padding=1),
        nn.BatchNorm2d(6) if norm else nn.Identity(),
        nn.ReLU(),
        Residual(nn.Conv2d(6, 12, 3, padding=1, groups=6), nn.Conv2d(12, 6, 1), nn.ReLU()),
        nn.Conv2d(6, 6, 3, padding=1, groups=6, bias=False),
        nn.Conv2d(6, 4, 1),
        nn.ReLU(),
        nn.ConvTranspose2d(4, 4, 2, 2),
        *classifier(flatten),
    ).eval()


def flax_convnet(flatten=None):
    return nn.Sequential(
        nn.Conv2d(3, 6, 3, padding=1),
        nn.BatchNorm2d(6),
        nn.ReLU(),
        nn.Conv2d(6, 6, 3, padding=1, groups=6),
        nn.ReLU(),
        nn.ConvTranspose2d(6, 4, 2, 2),
        *classifier(flatten),
    ).eval()


class KerasAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.norm = nn.Conv2d(3, 8, 4, 4), nn.LayerNorm(8)
        self.attention, self.head = nn.MultiheadAttention(8, 2, batch_first=True), nn.Linear(8, 5)

    def forward(self, x):
        normed = self.norm(x := self.patches(x).flatten(2).transpose(1, 2))
        return self.head((x + self.attention(normed, normed, normed)[0]).mean(1))


def images_of(pixels, mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.4)):
    return ((torch.tensor(pixels) / 255 - torch.tensor(mean)) / torch.tensor(std)).permute(0, 3, 1, 2)
