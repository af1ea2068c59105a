import re

from tests.support import ROOT


def test_the_readmes_example_learns():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    assert names["metrics"]["loss"] < 0.1 * names["batch"](0)["y"].var()
