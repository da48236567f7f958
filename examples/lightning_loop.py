"""visgraft's loader and graft under Lightning: python examples/lightning_loop.py DATA --weights SOURCE."""

import argparse

import lightning
import torch
import torch.nn.functional as F

import visgraft
from visgraft import augment as A


class Classifier(lightning.LightningModule):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: visgraft.Batch) -> torch.Tensor:
        images, labels = batch
        return F.cross_entropy(self.model(images), labels)

    def validation_step(self, batch: visgraft.Batch) -> None:
        images, labels = batch
        self.log("accuracy", (self.model(images).argmax(dim=1) == labels).float().mean(), batch_size=len(batch))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="resnet18")
    parser.add_argument("--weights", default="hf:timm/resnet18.a1_in1k")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=3)
    given = parser.parse_args()
    lightning.seed_everything(0)

    scaling = [A.Rescale(), A.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    augmented = A.Pipeline([A.RandomResizedCrop(given.size), A.HorizontalFlip(), *scaling])
    plain = A.Pipeline([A.Resize((given.size, given.size)), *scaling])
    train = visgraft.Loader(given.data, augmented, 16, split="train", weights="balanced")
    val = visgraft.Loader(given.data, plain, 16, shuffle=False, split="val")
    model = visgraft.build_model(given.model, given.weights, num_classes=len(train.dataset.classes))

    # On several devices, give each loader its rank and world_size: Lightning divides only a DataLoader.
    trainer = lightning.Trainer(max_epochs=given.epochs, devices=1, logger=False)
    trainer.fit(Classifier(model), train, val)
    print(f"accuracy {trainer.callback_metrics['accuracy']:.3f}")


if __name__ == "__main__":
    main()
