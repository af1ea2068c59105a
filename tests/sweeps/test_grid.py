"""The grid's names, mistakes and limits."""

import pytest

from purestep import UserError
from purestep.sweeps.grid import MAX_MEMBERS, expand_grid
from tests.config.capped import capped_refusals
from tests.support import TOY


def test_a_name_depends_on_the_members_own_values_alone():
    names = [member.name for member in expand_grid(["xe/adamw.learning_rate=[1e-3]", "SEED=[0, 1]"])]
    assert names == ["SEED=0,xe.adamw.learning_rate=0.001", "SEED=1,xe.adamw.learning_rate=0.001"]
    assert names[1] in [
        member.name for member in expand_grid([" SEED = (2, 1)", "xe/adamw.learning_rate=[0.001, 1]"])
    ]
    odd = expand_grid(
        ["X=[1, '1', None, 'None', '../a', '..\\\\a', 'é', 'ü', [1, 2], (1, 2), @f(), @f, %r]" % ("a" * 999)]
    )
    assert len({member.name for member in odd}) == len(odd) == 13
    assert all(len(member.name) < 200 and "/" not in member.name and member.name.isascii() for member in odd)


@pytest.mark.parametrize(
    ("varied", "message"),
    [
        (["SEED=1"], "must bind one name to a list"),
        (["SEED=0,1"], "must bind one name to a list"),
        (["SEED=[]"], "must bind one name to a list"),
        (["Stage.precision=[fp32, bf16]"], "text in quotes"),
        (["X=[1e-3, 0.001]"], "0.001 of X twice"),
        (["X=[1]", "X=[2]"], "names X twice"),
        (["STEPS=[1]"], "both --vary and --gin_bindings"),
    ],
)
def test_a_bad_grid_is_refused(varied, message):
    with pytest.raises(UserError, match=message):
        expand_grid(varied, ["STEPS=3"])


def test_a_sweep_past_its_limit_is_refused(run):
    flags = {
        "many axes": [f"--vary=M{n}={list(range(10))}" for n in range(6)],
        "one long axis": [f"--vary=SEED={list(range(100_000))}"],
        "one member of many": [*(f"--vary=M{n}=[0, 1]" for n in range(60)), "--index=0"],
        "processes": ["--vary=SEED=[0, 1]", "--parallel=1000000000"],
    }
    messages = capped_refusals({name: ["sweep", TOY, f"--workdir={run}", *flags[name]] for name in flags})
    assert "The grid has 1,000,000 members" in messages["many axes"]
    for message in messages.values():
        assert "above the limit of 10,000" in message
    assert not run.exists()


def test_a_grid_at_the_limit_is_accepted():
    members = expand_grid([f"SEED={list(range(100))}", f"STEPS={list(range(100))}"])
    assert len({member.name for member in members}) == MAX_MEMBERS
