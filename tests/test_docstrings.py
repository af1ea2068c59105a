"""Runs the examples in the package's docstrings."""

import doctest
import importlib

import pytest

import purestep
from tests.support import ROOT

MODULES_WITH_EXAMPLES = sorted(
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for file in (ROOT / "purestep").rglob("*.py")
    if ">>> " in file.read_text()
)


@pytest.mark.parametrize("module", MODULES_WITH_EXAMPLES)
def test_a_modules_examples_print_what_they_show(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(importlib.import_module(module), optionflags=doctest.ELLIPSIS)
    assert attempted and not failed


@pytest.mark.parametrize("name", ["fit", "make_train_step", "make_eval_step", "init_state", "adamw", "save"])
def test_a_main_function_lists_its_arguments_and_has_an_example(name):
    docstring = getattr(purestep, name).__doc__
    assert "Args:" in docstring and ">>> " in docstring
