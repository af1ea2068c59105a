"""Every command parses its own flags, and loads no more than it needs."""

import json
import subprocess
import sys

import pytest

from purestep.cli.parser import COMMANDS, parse_command_line
from tests.support import ROOT, write_csv_data

RUN_COMMANDS = """
import json, sys
from purestep.main import main

for words in json.loads(sys.argv[1]):
    try:
        status = main(words)
    except SystemExit as end:
        status = end.code
    assert status == 0, words
print(json.dumps(list(sys.modules)))
"""


def run_and_list_modules(*commands):
    line = [sys.executable, "-c", RUN_COMMANDS, json.dumps(commands, default=str)]
    *printed, modules = subprocess.check_output(line, cwd=ROOT, text=True).splitlines()
    return "\n".join(printed), set(json.loads(modules))


def test_every_command_has_json_and_answers_help_without_torch_or_numpy():
    printed, modules = run_and_list_modules(["--help"], *([command, "--help"] for command in COMMANDS))
    assert printed.count("[--json]") == 1 + len(COMMANDS)
    assert not {"torch", "numpy", "jax"} & modules


def test_inspect_and_score_work_without_torch(tmp_path):
    data = write_csv_data(tmp_path / "data", 2, 1, 1)
    predictions = tmp_path / "predictions.json"
    predictions.write_text(json.dumps([{"image_id": "test00.png", "caption": "a circle"}]))
    _, modules = run_and_list_modules(
        ["inspect", data], ["score", predictions, data / "captions.csv", "--subset"]
    )
    assert not {"torch", "jax"} & modules


def test_a_misspelt_command_gets_a_hint(capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_command_line(["evalute", "run"])
    assert "Did you mean evaluate?" in capsys.readouterr().err
