"""The time left, as a terminal shows it."""

import pytest

from formats.console import terminal


@pytest.fixture
def report(monkeypatch, capsys):
    """Report megabytes done, of 1,000, at some second. Give the line that this printed."""
    reporter, now = terminal.ConsoleReporter(), [0.0]
    monkeypatch.setattr(terminal.time, "monotonic", lambda: now[0])
    reporter.progress("Scanning", 0, 10**9)

    def at(second, megabytes, note=None):
        now[0] = second
        if note:
            reporter.note(note)
        capsys.readouterr()
        reporter.progress("Scanning", megabytes * 10**6, 10**9)
        return capsys.readouterr().err.strip()

    return at


def test_the_wait_for_the_first_bytes_is_no_part_of_the_rate(report):
    assert report(30, 10) == "Scanning 10.0 MB of 1.0 GB"
    assert report(40, 910) == "Scanning 910.0 MB of 1.0 GB, 90.0 MB/s, 1.0 s left"


def test_a_wait_that_is_noted_starts_the_estimate_anew(report):
    report(1, 10)
    assert report(30, 20, note="Compiling") == "Scanning 20.0 MB of 1.0 GB"
    assert report(40, 510).endswith("49.0 MB/s, 10.0 s left")


def test_tasks_that_were_done_before_soon_stop_counting(report):
    report(0.1, 1)
    lines = [report(second, 800 + second) for second in range(5, 101, 5)]
    assert ", 1.0 MB/s, " in lines[-1]
