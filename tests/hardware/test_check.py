"""A node's check. NVML is given answers here, and tests/pretend_gpu takes the check through a device."""

import types

import pynvml
import pytest
import torch

from genk8s_trainers.hardware import check, network
from genk8s_trainers.hardware.check import check_node
from genk8s_trainers.hardware.device_errors import is_device_error
from genk8s_trainers.hardware.driver import Driver

GPU = torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _a_node_without_gpus(monkeypatch):
    monkeypatch.setenv("GENK8S_NODE", "gpu-7")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def nvml(monkeypatch):
    def answer(**answers):
        def giving(value):
            def ask(*_):
                if isinstance(value, Exception):
                    raise value
                return value

            return ask

        for name, value in ({"Init": None, "Shutdown": None, "DeviceGetHandleByUUID": 0} | answers).items():
            monkeypatch.setattr(pynvml, f"nvml{name}", giving(value))

    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(uuid="0"))
    return answer


def test_a_cpu_passes_and_its_random_numbers_are_left_alone():
    before = torch.get_rng_state()
    found = check_node(0, 0)
    assert (found.node, found.devices, found.driver, found.failure) == ("gpu-7", ["CPU"], None, None)
    assert torch.get_rng_state().equal(before)


def test_one_wrong_number_in_a_product_is_a_defect(monkeypatch):
    def miscalculate(left, right):
        product = left @ right
        product[5, 7] += 1
        return product

    monkeypatch.setattr(torch, "mm", miscalculate)
    found = check_node(0, 0)
    assert (found.is_defective, "its CPU multiplies matrices wrongly" in found.failure) == (True, True)
    assert check_node(0, 0, may_compute=False).failure is None


def test_a_stuck_bit_is_a_defect(monkeypatch):
    fill = torch.Tensor.fill_

    def fill_but_one_bit(tensor, value):
        fill(tensor, value)[9] |= 1
        return tensor

    monkeypatch.setattr(torch.Tensor, "fill_", fill_but_one_bit)
    assert "does not keep what is written" in check_node(0, 0).failure


@pytest.mark.parametrize(("error", "passes"), [(torch.OutOfMemoryError("full"), True), (RuntimeError("busy"), False)])
def test_a_device_that_another_program_holds_is_not_defective(monkeypatch, error, passes):
    def refuse(*_):
        raise error

    monkeypatch.setattr(check, "_keeps_what_is_written", refuse)
    found = check_node(0, 0)
    assert (found.failure is None, found.is_defective) == (passes, False)


@pytest.mark.parametrize(("cuda", "cause"), [(12080, "runs CUDA up to 12, and the image has"), (13000, "finds 0")])
def test_missing_gpus_are_blamed_on_the_driver_only_if_it_is_too_old(monkeypatch, nvml, cuda, cause):
    monkeypatch.setattr(torch.version, "cuda", "13.1")
    nvml(SystemGetDriverVersion="570.1", SystemGetCudaDriverVersion=cuda)
    found = check_node(8, 0)
    assert (cause in found.failure, found.driver, found.is_defective) == (True, "570.1", False)


REFUSED = pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.mark.parametrize(
    ("rows", "pages", "defect"),
    [
        ((3, 1, 0, 0), REFUSED, None),
        ((0, 1, 1, 0), REFUSED, "needs a reset"),
        ((0, 9, 0, 1), REFUSED, "must be replaced"),
        (REFUSED, 1, "needs a reset"),
        (REFUSED, 0, None),
        (REFUSED, REFUSED, None),
    ],
)
def test_only_bad_memory_that_is_still_in_use_is_a_defect(nvml, rows, pages, defect):
    nvml(DeviceGetRemappedRows=rows, DeviceGetRetiredPagesPendingStatus=pages)
    found = Driver().defect_of(GPU)
    assert defect in found if defect else found is None


def test_a_machine_without_nvml_has_no_driver(nvml):
    missing = pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    nvml(Init=missing, SystemGetDriverVersion=missing)
    assert Driver().version() is None


def test_errors_that_code_causes_are_not_the_devices():
    assert is_device_error("AcceleratorError: CUDA error: uncorrectable ECC error encountered")
    for text in ("an illegal memory access was encountered", "device-side assert triggered", "out of memory"):
        assert not is_device_error(f"CUDA error: {text}")


def test_the_transport_is_rdma_only_across_nodes_and_with_such_a_device_open(monkeypatch, tmp_path):
    monkeypatch.setattr(network, "_OPEN_FILES", tmp_path)
    (tmp_path / "3").symlink_to("/dev/nvidia0")
    assert network.transport_name(GPU, True, network._has_rdma_device_open()) == "NCCL over TCP"
    (tmp_path / "4").symlink_to("/dev/infiniband/uverbs0")
    assert network.transport_name(GPU, True, network._has_rdma_device_open()) == "NCCL over RDMA"
    assert network.transport_name(GPU, False, True) == "NCCL within a node"
