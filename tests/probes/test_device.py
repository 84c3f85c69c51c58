import subprocess
import sys

import numpy as np
import pytest
import torch

from yeasayer.probes import stacked
from yeasayer.probes.device import get_cuda_device, use_device
from yeasayer.probes.nested import fit_nested_probe
from yeasayer.stats.folds import Folds


@pytest.mark.parametrize(
    ("name", "expected"),
    [(None, {"cuda"}), ("cuda:1", {"cuda:1"}), ("cpu", set()), ("mps", set())],
)
def test_use_device_applies_in_solver_threads(name, expected, monkeypatch):
    devices = set()

    def get_no_free_bytes(device):
        devices.add(device)
        return 0

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(stacked, "get_free_bytes", get_no_free_bytes)
    monkeypatch.setattr(stacked, "_MIN_DEVICE_ELEMENTS", 1)
    features = np.random.default_rng(0).standard_normal((120, 110), dtype=np.float32)
    folds = Folds.from_groups(np.arange(120) % 3, seed=0)
    with use_device(name):
        fit_nested_probe([features.copy] * 2, features[:, 0] > 0, folds)
    assert devices == expected


def test_use_device_restores_previous_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with use_device("cuda:1"):
        with pytest.raises(KeyError), use_device("cpu"):
            raise KeyError
        assert get_cuda_device() == "cuda:1"
    assert get_cuda_device() == "cuda"


def test_use_device_selects_cpu_when_cuda_is_unavailable(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with use_device("cuda"):
        assert get_cuda_device() is None


@pytest.mark.skipif(sys.platform == "win32", reason="torch detects the driver on Windows")
def test_large_fit_does_not_import_torch_without_gpu_driver_or_unused_avx512():
    code = (
        "import sys, numpy as np; from yeasayer.probes import device, logistic, matmul\n"
        "device._GPU_DRIVER_PATHS, matmul._has_unused_avx512 = (), lambda: False\n"
        "features = np.random.default_rng(0).standard_normal((120, 4096), dtype=np.float32)\n"
        "logistic.fit_logistic(features, features[:, 0] > 0, np.ones((120, 1), dtype=bool))\n"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_use_device_does_not_import_torch():
    code = (
        "import sys; from yeasayer.probes.device import use_device\n"
        "with use_device('cuda:1'): print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
