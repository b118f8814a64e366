"""Telling ranks that hang from ranks that are slow, against a given clock."""

from types import SimpleNamespace

import pytest

from compile_gate.engine.ranks import hangs

pytestmark = pytest.mark.unit

HANG_S = 30


def seconds_until_a_hang(monkeypatch, *, cores, over_nccl, line=lambda now: 7, compiling=False):
    """None if there is none within an hour. Each rank keeps its share of `cores` busy, and stands at `line`."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, sleep=lambda seconds: None)
    monkeypatch.setattr(hangs, "time", clock)

    def rank(share):
        return SimpleNamespace(
            worker=SimpleNamespace(doing="call 1", waited_s=0),
            journal=[],
            ask_for_stack=lambda: None,
            stack=lambda: [("model.py", line(clock.now))],
            is_compiling=lambda: compiling,
            cpu_seconds=lambda: share * clock.now,
        )

    detector = hangs.HangDetector([rank(share) for share in cores], HANG_S, waiting_spins=over_nccl)
    while clock.now < 3600:
        if detector.is_a_hang([0, 1]):
            return clock.now
        clock.now += 7.5
    return None


@pytest.mark.parametrize(
    ("cores", "over_nccl", "seconds"),
    [
        pytest.param((1, 1), True, HANG_S, id="NCCL, where ranks that wait spin"),
        pytest.param((1, 0), False, HANG_S, id="gloo, and one rank waits"),
        pytest.param((1, 1), False, 4 * HANG_S, id="gloo, and both may be in a long operator"),
    ],
)
def test_ranks_that_stand_still_hang_however_busy_they_are(monkeypatch, cores, over_nccl, seconds):
    assert seconds_until_a_hang(monkeypatch, cores=cores, over_nccl=over_nccl) == seconds


def test_a_rank_that_the_gate_has_paused_does_not_hang_however_long_another_was_paused_before(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(hangs, "time", clock)
    workers = [SimpleNamespace(waited_s=100), SimpleNamespace(waited_s=0)]
    detector = hangs.HangDetector([SimpleNamespace(worker=worker, cpu_seconds=lambda: 0) for worker in workers], HANG_S)
    clock.now, workers[1].waited_s = 50, 45
    assert detector.seconds == 5


def test_ranks_that_move_do_not_hang(monkeypatch):
    assert seconds_until_a_hang(monkeypatch, cores=(1, 1), over_nccl=True, line=lambda now: now // 20) is None


def test_ranks_that_compile_do_not_hang(monkeypatch):
    assert seconds_until_a_hang(monkeypatch, cores=(1, 1), over_nccl=True, compiling=True) is None
