import re

import pytest

from swag_dist.terminal import Terminal

PATH = "/a/folder-with-a-name/that-is-longer/than-the-terminal"
PROSE = f"swag_calibrated is best, with a test NLL of 0.285, as the report in {PATH} shows."


def shown(capsys, monkeypatch, method, on_terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", "1" if on_terminal else "0")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "40")
    getattr(Terminal(), method)(PROSE)
    text = re.sub(r"\x1b\[[0-9;]*m", "", "".join(capsys.readouterr()))
    return text.splitlines()


@pytest.mark.parametrize("method", ["explain", "warn"])
def test_prose_wraps_between_words_on_a_terminal(capsys, monkeypatch, method):
    lines = shown(capsys, monkeypatch, method, on_terminal=True)
    assert [line for line in lines if len(line) > 40] == [PATH]
    assert " ".join(lines).removeprefix("Warning: ") == PROSE


@pytest.mark.parametrize("method", ["explain", "warn"])
def test_prose_is_one_line_in_a_log(capsys, monkeypatch, method):
    (line,) = shown(capsys, monkeypatch, method, on_terminal=False)
    assert line.removeprefix("Warning: ") == PROSE
