import sys

import pytest
import torch
from torch._inductor.exc import InductorError, InvalidCxxCompiler
from training_support import Tiny, train, train_command

from visgraft.cli.app import main
from visgraft.core.device_faults import naming_device_faults
from visgraft.core.errors import ModelError, RunError
from visgraft.models.trial import blaming_the_size

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device\nCUDA kernel errors might be ..."
# In torch's own words, each with a part of the advice that fits.
FAULTS = [
    (RuntimeError(NO_KERNEL), "no code for this GPU"),
    (RuntimeError("MPS backend out of memory (MPS allocated: 8.9 GiB, max allowed: 9 GiB). Tried"), "--batch-size"),
    (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), "--batch-size"),
    (NotImplementedError("The operator 'aten::x' is not currently implemented for the MPS device. If"), "FALLBACK=1"),
    (NotImplementedError("Could not run 'torchvision::nms' with arguments from the 'CUDA' backend. This"), "lacks an"),
    (NotImplementedError("\"cdist_cuda\" not implemented for 'BFloat16'"), "precision=fp32"),
    (RuntimeError("Expected all tensors to be on the same device, but found at least two devices"), "wrong device"),
    (RuntimeError("Input type (MPSFloatType) and weight type (torch.FloatTensor) should be the same"), "wrong"),
    (RuntimeError("Placeholder storage has not been allocated on MPS device!"), "wrong device"),
    (RuntimeError("Adaptive pool MPS: input sizes must be divisible by output sizes."), "--device cpu"),
    (RuntimeError("The NVIDIA driver on your system is too old (found version 11040)."), "Update the driver"),
    (RuntimeError("cuDNN error: CUDNN_STATUS_NOT_INITIALIZED"), "the device failed"),
    (RuntimeError("histc does not have a deterministic implementation, but you set"), "deterministic=false"),
    (RuntimeError("NCCL error in: NCCLUtils.cpp:77, remote process exited"), "lost touch"),
    (InductorError(InvalidCxxCompiler(), None), "compile=false"),
]  # fmt: skip


def test_a_trial_does_not_blame_the_size_for_the_device():
    for error, advice in FAULTS:
        with pytest.raises(RunError, match=advice) as raised, blaming_the_size("net", torch.empty(1, 3, 8, 8)):
            raise error
        assert raised.value.__cause__ is error and "\n" not in str(raised.value)


def test_other_errors_stay_what_they_are():
    with pytest.raises(ModelError, match="another --image-size"), blaming_the_size("net", torch.empty(1, 3, 2, 2)):
        Tiny()(torch.empty(1, 3, 2, 2))
    with pytest.raises(RuntimeError, match="Input type"), naming_device_faults():
        Tiny()(torch.empty(1, 3, 16, 16, dtype=torch.float64))


def test_a_model_that_leaves_a_tensor_on_the_cpu_is_told_so(photos, tmp_path, pretend_device, monkeypatch):
    forward = Tiny.forward
    monkeypatch.setattr(Tiny, "forward", lambda model, images: forward(model, images) + torch.zeros(3))
    with pytest.raises(RunError, match="a tensor is on the wrong device"):
        train(photos, tmp_path / "run", "device=cuda")
    assert not (tmp_path / "run").exists()


def test_every_command_ends_with_one_message(photos, tmp_path, monkeypatch, capsys):
    run, forward = train(photos, tmp_path / "run", "epochs=1").folder, Tiny.forward

    def failing_after_the_trials(model, images):
        if len(images) > 2:
            raise fault
        return forward(model, images)

    monkeypatch.setattr(Tiny, "forward", failing_after_the_trials)
    uses = [[command, run, photos / "val", "--trust-code"] for command in ("predict", "evaluate")]
    for fault, cause in ((RuntimeError(NO_KERNEL), "no code for this GPU"), (torch.OutOfMemoryError(), "of memory")):  # noqa: B007
        for words in (*uses, train_command(photos, tmp_path / "another")[3:]):
            monkeypatch.setattr(sys, "argv", ["visgraft", *map(str, words)])
            with pytest.raises(SystemExit) as ended:
                main()
            assert ended.value.code == 2 and cause in capsys.readouterr().err.splitlines()[-1]
