"""A run's folder: checkpoints that resume exactly, the metrics log, and provenance."""

from visgraft.runs.maskrcnn_folder import find_last_checkpoint
from visgraft.runs.provenance import fingerprint_tensors, write_provenance
from visgraft.runs.signals import StopRequest

__all__ = ["StopRequest", "find_last_checkpoint", "fingerprint_tensors", "write_provenance"]
