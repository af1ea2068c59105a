import json

import gin
from gin.selector_map import SelectorMap

from tests.commands import bind
from tests.support import TOY, cli, refused


def test_a_run_stores_a_python_constant_and_refuses_another_value(tmp_path, monkeypatch):
    def define(value):
        monkeypatch.setattr(gin.config, "_CONSTANTS", SelectorMap())  # as in a new process
        gin.constant("rates.PEAK", value)

    define(0.00123)
    cli(TOY, *bind("adam.learning_rate=%rates.PEAK"), f"--workdir={tmp_path}", "--stop_after=1")
    assert json.loads((tmp_path / "provenance.json").read_text())["effective"]["%rates.PEAK"] == "0.00123"
    define(0.5)
    assert "%rates.PEAK: 0.00123 -> 0.5" in refused(f"--workdir={tmp_path}")
    define(0.00123)
    cli(f"--workdir={tmp_path}", "--stop_after=1")
