import sys
import time

import pytest

from nc_onnx.progress import show_progress, track


@pytest.mark.parametrize("terminal", [True, False])
def test_bars_are_drawn_on_a_terminal_and_never_into_a_log(terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with show_progress():
        for _ in track(range(2), "Waiting"):
            time.sleep(0.6)
    assert ("Waiting" in capsys.readouterr().err) == terminal
