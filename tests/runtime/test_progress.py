import io
import time

import pytest
from rich.console import Console

from pymc_occam.runtime import Runner, progress


def use_console(monkeypatch, delay=0.02, **options):
    console = Console(file=io.StringIO(), _environ={"TERM": "xterm"}, **options)
    monkeypatch.setattr(progress, "_console", lambda: console)
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay)
    return console.file


def nested_work(runner):
    def inner(*_):
        Runner().map(lambda *_: time.sleep(0.1), None, range(2), description="inner")

    runner.map(inner, None, range(2), description="[outer]")


def test_only_the_outermost_bar_is_drawn_and_then_erased(monkeypatch, capsys):
    screen = use_console(monkeypatch, force_terminal=True)
    nested_work(Runner())
    assert "[outer]" in screen.getvalue()
    assert "inner" not in screen.getvalue()
    assert screen.getvalue().endswith("\x1b[2K")
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("terminal", "delay", "progressbar"), [(False, 0, True), (True, 60, True), (True, 0, False)]
)
def test_silent_in_a_pipe_for_short_work_or_on_request(monkeypatch, terminal, delay, progressbar):
    screen = use_console(monkeypatch, delay, force_terminal=terminal)
    nested_work(Runner(progressbar=progressbar))
    assert screen.getvalue() == ""


def test_a_notebook_gets_one_output_that_ends_blank(monkeypatch):
    use_console(monkeypatch, force_jupyter=True)
    shown = []
    monkeypatch.setattr(
        "IPython.core.display_functions.display",
        lambda content, display_id, **_: shown.append((display_id, content)),
    )
    nested_work(Runner())
    assert len({display_id for display_id, _ in shown}) == 1
    assert "[outer]" in shown[1][1]._repr_mimebundle_(None, None)["text/html"]
    assert not any(shown[-1][1].values())
