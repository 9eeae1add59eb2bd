import io
import os
import re
import sys

import pytest

from ithaca.engine.watch.display import Display
from ithaca.engine.watch.watcher import Watcher
from tests.engine.watch.runs import config_in, metrics, rows, train


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("done", "last", "shown"), [(0, 25, [1, 10, 20, 25]), (12, 22, [13, 20, 22]), (8, 10, [9, 10])]
)
def test_plain_lines_come_at_the_first_step_every_tenth_and_the_last(tmp_path, capsys, done, last, shown):
    train(config_in(tmp_path, "log.every=10"), done, last)
    assert [int(step) for step in re.findall(r"^step (\d+)/25 ", capsys.readouterr().out, re.MULTILINE)] == shown


def test_time_left_forgets_the_first_step(tmp_path, capsys):
    with Watcher(config_in(tmp_path), 0) as watcher:
        watcher.record(metrics(1, step_s=4000))
        watcher.record(metrics(2, step_s=3, mfu=0.412))
    first, second = capsys.readouterr().out.splitlines()
    assert first.endswith("1d 2h left")
    assert second == "step 2/25  loss 2.5000  grad norm 1  lr 1.00e-03  1,234 tok/s  MFU 41%  1.50 GiB  0:01:09 left"


def test_a_terminal_gets_a_bar_and_users_text_stays_text(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", terminal := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    Display(25, 0, 1).summary({"data": "[/bold] :smile:"})
    with Watcher(config_in(tmp_path), 0) as watcher:
        watcher.record(metrics(12))
        assert terminal.getvalue().rfind("\x1b[?25h") > terminal.getvalue().rfind("\x1b[?25l")  # the cursor shows
        watcher.note("[red]a\x1b]0;title\x07")
    text = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", terminal.getvalue())
    assert "data  [/bold] :smile:" in text
    assert "[red]a\\x1b]0;title\\x07\n" in text
    assert re.search(r"step 12/25 ━.* loss 2\.5000  1,234 tok/s  1\.50 GiB  0:00:26 left", text)
    assert sys.stdout is terminal


def test_a_closed_pipe_does_not_end_the_run(tmp_path, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        monkeypatch.setattr(sys, "stdout", pipe)
        train(config_in(tmp_path), 0, 25)
        print("nor does a later print", flush=True)
    assert len(rows(tmp_path / "metrics.jsonl")) == 25


def test_an_ascii_locale_does_not_end_the_run(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    Display(25, 0, 1).summary({"layout": "tp2 × sp2", "a": "b"})
    assert written.getvalue() == b"layout  tp2 ? sp2\na       b\n"
