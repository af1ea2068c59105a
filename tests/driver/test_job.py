from dataclasses import replace

import pytest

from purestep import UserError
from purestep.driver.job import build_job
from purestep.driver.run import open_run
from purestep.driver.stage_state import build_first_state
from purestep.stage import ResolvedStage, Weights


def test_a_stage_keeps_its_length_as_written_and_a_job_has_it_in_steps(unbroken):
    run = open_run(unbroken)
    stage = replace(run.stages()[0], steps="20 examples")
    resolved = build_job(run, stage).stage
    assert (stage.steps, type(resolved), resolved.steps) == ("20 examples", ResolvedStage, 3)
    assert run.setup(stage).count_steps() == run.setup(resolved).count_steps() == 3


def test_a_task_checks_its_first_state_but_no_template_that_lacks_its_weights(unbroken):
    def refuse(state):
        raise UserError("Not this state.")

    def build_checking_job():
        job = build_job(run, replace(run.stages()[0], start_from=Weights(str(unbroken))))
        return replace(job, training=replace(job.training, check_first_state=refuse))

    run = open_run(unbroken)
    build_first_state(run, build_checking_job(), as_template=True)
    with pytest.raises(UserError, match="Not this state"):
        build_first_state(run, build_checking_job())
