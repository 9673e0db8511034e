"""What long work prints to a log file."""

import time

from gptbert import console


def test_long_work_says_what_it_is_and_short_work_says_nothing(monkeypatch, capsys):
    monkeypatch.setattr(console, "_SECONDS_OF_SILENCE", 0.1)
    with console.working("Outer"):
        with console.working("Quick"):
            pass
        with console.progress("Slow", 2) as show:
            show(1, "half")
            time.sleep(0.5)
        time.sleep(0.5)
    printed = capsys.readouterr().err
    assert "Slow: half" in printed and "Outer (" in printed and "Quick" not in printed


def test_the_time_left_does_not_follow_the_last_few_steps(monkeypatch, capsys):
    now = 0
    monkeypatch.setattr(console._console, "get_time", lambda: now)
    monkeypatch.setattr(console, "_SECONDS_OF_SILENCE", 0.1)
    with console.progress("Training", 121) as show:
        for done, seconds in enumerate([0] + [4] * 10 + [28] * 10, 1):  # short batches, then long ones
            now += seconds
            show(done, f"step {done}")
        time.sleep(0.5)
    assert "Training: step 21, 26:40 left" in capsys.readouterr().err  # 100 steps at the mean of 16 s
