import os
import signal

import pytest

from slidemaps.cluster.preload import defer_interrupt, restore_environment


@pytest.mark.parametrize("presses", [1, 2])
def test_only_first_interrupt_is_deferred(presses):
    before, finished = signal.signal(signal.SIGINT, signal.default_int_handler), False
    with pytest.raises(KeyboardInterrupt), defer_interrupt():
        for _ in range(presses):
            signal.raise_signal(signal.SIGINT)
        finished = True
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert finished == (presses == 1)


def test_environment_is_restored(monkeypatch):
    monkeypatch.setenv("KEPT", "1")
    with restore_environment(["KEPT", "ADDED"]):
        os.environ.update(KEPT="2", ADDED="3")
    assert os.environ["KEPT"] == "1" and "ADDED" not in os.environ
