"""Models: build one by name, graft weights onto it, freeze parts of it, and save it as a file that describes itself."""

from visgraft.models.build import Graft, graft_model
from visgraft.models.channels import make_divisible
from visgraft.models.factories import MODELS
from visgraft.models.file import read_model, save_model
from visgraft.models.freeze import freeze_stages
from visgraft.models.spec import ModelSpec, Preprocessing
from visgraft.models.stages import list_stages

__all__ = [
    "MODELS",
    "Graft",
    "ModelSpec",
    "Preprocessing",
    "freeze_stages",
    "graft_model",
    "list_stages",
    "make_divisible",
    "read_model",
    "save_model",
]
