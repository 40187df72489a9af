"""The seam's own logic, against a torch whose calls have the real ones' names and signatures."""

import contextlib
from unittest import mock

import pytest
import torch as real_torch

from otel_llmstats.device.accelerator import Accelerator


@pytest.fixture
def torch():
    torch = mock.Mock(spec=["get_device_module", "accelerator", "Event", "version", "_C"])
    torch.accelerator = mock.create_autospec(real_torch.accelerator)
    torch.accelerator.current_device_index.return_value = 0
    cuda = torch.get_device_module.return_value = mock.create_autospec(real_torch.cuda)
    cuda.is_current_stream_capturing.return_value = False
    torch.version.hip = None
    return torch


def test_another_device_is_made_current_only_around_the_record(torch):
    current, event, seen = torch.accelerator.current_device_index, mock.Mock(), []

    @contextlib.contextmanager
    def device(index):
        current.return_value = index
        yield
        current.return_value = 0

    torch.get_device_module().device = device
    event.record = lambda: seen.append(current())
    assert all(Accelerator(torch, "cuda").record(event, index) for index in (1, 0))
    assert seen == [1, 0]


def test_nothing_is_recorded_into_a_capture(torch):
    torch.get_device_module().is_current_stream_capturing.return_value = True
    event = mock.Mock()
    assert not Accelerator(torch, "cuda").record(event, 0)
    event.record.assert_not_called()


def test_reading_switches_the_device_and_relaxes_the_capture_mode_temporarily(torch, monkeypatch):
    thread_modes, status = [0], 0

    def exchange(pointer):
        thread_modes.append(pointer._obj.value)
        pointer._obj.value = thread_modes[-2]
        return status

    monkeypatch.setattr("ctypes.PyDLL", library := mock.Mock())
    library().cuThreadExchangeStreamCaptureMode = exchange
    torch.get_device_module().device = device = mock.MagicMock()
    with Accelerator(torch, "cuda").reading_events(1):
        assert thread_modes == [0, 2]
    assert thread_modes == [0, 2, 0]
    device.assert_called_once_with(1)
    status = 3
    with pytest.raises(OSError, match="capture mode"), Accelerator(torch, "cuda").reading_events(1):
        pass
