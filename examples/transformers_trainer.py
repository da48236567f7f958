"""visgraft's loader and graft under transformers' Trainer: python examples/transformers_trainer.py DATA."""

import argparse
from typing import Any

import torch
import torch.nn.functional as F
import transformers

import visgraft
from visgraft import augment as A


class Trainer(transformers.Trainer):
    """It takes its batches from a `visgraft.Loader`."""

    def __init__(self, loader: visgraft.Loader, **options: Any) -> None:
        super().__init__(train_dataset=loader.dataset, **options)
        self.loader = loader

    def get_train_dataloader(self) -> Any:
        return self.loader

    def _get_num_items_in_batch(self, *_: object) -> None:
        """It is for losses over tokens."""

    def floating_point_ops(self, inputs: Any) -> int:
        return 0

    def compute_loss(self, model: torch.nn.Module, inputs: Any, **_: object) -> torch.Tensor:
        images, labels = inputs.to(self.args.device)
        return F.cross_entropy(model(images), labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", default="resnet50")
    parser.add_argument("--weights", default="hf:microsoft/resnet-50")
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--epochs", type=int, default=3)
    given = parser.parse_args()
    transformers.set_seed(0)

    scaling = [A.Rescale(), A.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    augmented = A.Pipeline([A.RandomResizedCrop(given.size), A.HorizontalFlip(), *scaling])
    plain = A.Pipeline([A.Resize((given.size, given.size)), *scaling])
    train = visgraft.Loader(given.data, augmented, 16, split="train")
    model = visgraft.build_model(given.model, given.weights, num_classes=len(train.dataset.classes))

    settings = transformers.TrainingArguments("runs/trainer", num_train_epochs=given.epochs, learning_rate=1e-3)
    Trainer(train, model=model, args=settings).train()

    val = visgraft.Loader(given.data, plain, 16, shuffle=False, split="val", device=settings.device)
    with torch.no_grad():
        right = sum((model.eval()(images).argmax(dim=1) == labels).sum() for images, labels in val)
    print(f"accuracy {right / len(val.dataset):.3f}")


if __name__ == "__main__":
    main()
