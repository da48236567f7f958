# What `__init__.py` loads on first use, for editors and type checkers.

from visgraft import augment as augment
from visgraft import config as config
from visgraft import data as data
from visgraft import models as models
from visgraft import runs as runs
from visgraft import training as training
from visgraft.config.load import load_config as load_config
from visgraft.core.batch import Batch as Batch
from visgraft.core.errors import VisgraftError as VisgraftError
from visgraft.core.errors import WeightsError as WeightsError
from visgraft.core.padding import collate as collate
from visgraft.core.padding import pad_images as pad_images
from visgraft.core.padding import resize_masks as resize_masks
from visgraft.core.registry import Registry as Registry
from visgraft.core.sample import Sample as Sample
from visgraft.core.world import setup as setup
from visgraft.data.open import open_dataset as open_dataset
from visgraft.data.sampler import Sampler as Sampler
from visgraft.inference.load import load as load
from visgraft.loading.grounding import ground as ground
from visgraft.loading.loader import Loader as Loader
from visgraft.loading.wrap import offload as offload
from visgraft.models.build import build_model as build_model
from visgraft.models.freeze import freeze as freeze
from visgraft.models.freeze import unfreeze as unfreeze
from visgraft.runs.run import Run as Run
from visgraft.training.train import train as train
from visgraft.weights.load import load_weights as load_weights
from visgraft.weights.load import match_weights as match_weights
from visgraft.weights.plan import WeightPlan as WeightPlan
from visgraft.weights.read import read_weights as read_weights

__version__: str
