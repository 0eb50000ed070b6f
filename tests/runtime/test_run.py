"""What a rank does before it trains."""

import json
from types import SimpleNamespace
from unittest import mock

import torch
from support import tiny
from support.commands import run_script

from perf_recipes.runtime import run
from perf_recipes.runtime.backends.portable.backend import PortableBackend
from perf_recipes.runtime.ranks import Ranks

TINY = "llama3_8b_pretrain_8gpu_gb300_bf16 -ng 1 --num_layers 1 --hidden_size 64 --vocab_size 256"


def test_the_environment_is_set_before_torch_loads_and_an_exported_value_wins(tmp_path):
    (tmp_path / "torch.py").write_text("import json, os; print(json.dumps(dict(os.environ))); raise SystemExit")
    done = run_script(*TINY.split(), env={"PYTHONPATH": str(tmp_path), "NCCL_NVLS_ENABLE": "1"}, cwd=tmp_path)
    seen = json.loads(done.stdout.splitlines()[-1])
    assert (seen["CUDA_DEVICE_MAX_CONNECTIONS"], seen["NCCL_NVLS_ENABLE"]) == ("32", "1")


def test_a_rank_takes_its_own_gpu_and_binds_beside_it(monkeypatch):
    gpus = [SimpleNamespace(pci_domain_id=9, pci_bus_id=bus, pci_device_id=0) for bus in (0x01, 0x1B)]
    monkeypatch.setattr(run, "device_kind", lambda cfg, ranks: "cuda")
    monkeypatch.setattr(run.numa, "bind", bind := mock.Mock())
    driver = {"is_available": lambda: True, "device_count": lambda: 2, "set_device": mock.Mock()}
    with mock.patch.multiple(torch.cuda, get_device_properties=lambda device: gpus[device.index], **driver):
        backend = run._start_backend(tiny.llama(), Ranks(3, 4, 1, 2), mock.Mock())
    assert (type(backend), backend.device) == (PortableBackend, torch.device("cuda", 1))
    bind.assert_called_once_with("0009:1b:00.0")
