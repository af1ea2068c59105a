from purestep.sweeps.grid import MAX_MEMBERS, grid
from tests.config.capped import capped_refusals
from tests.support import TOY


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
    members = grid([f"SEED={list(range(100))}", f"STEPS={list(range(100))}"])
    assert len({member.name for member in members}) == MAX_MEMBERS
