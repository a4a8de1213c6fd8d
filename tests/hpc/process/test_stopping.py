import signal
import time

import pytest

from hpc.process import stopping


@pytest.mark.parametrize(
    ("ages", "overdue"), [((200, 9), True), ((200, 1), False), ((200, 199), False)]
)
def test_only_a_sigterm_long_after_the_warning_is_the_last_call(monkeypatch, ages, overdue):
    times = [time.monotonic() - age for age in ages]
    signals = list(zip([signal.SIGUSR2, signal.SIGTERM], times, strict=True))
    monkeypatch.setattr(stopping, "_received", signals)
    assert stopping.is_overdue() is overdue


@pytest.mark.parametrize(("ages", "overdue"), [((20, 9), True), ((20, 19), False)])
def test_a_second_sigterm_ends_even_a_short_grace_period(monkeypatch, ages, overdue):
    signals = [(signal.SIGTERM, time.monotonic() - age) for age in ages]
    monkeypatch.setattr(stopping, "_received", signals)
    assert stopping.is_overdue() is overdue
