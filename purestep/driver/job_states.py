from purestep.core.state import TrainState
from purestep.driver.job import Job
from purestep.driver.run import Run
from purestep.driver.stage_state import build_first_state


def initial_state(run: Run, job: Job) -> TrainState:  # TEMP
    return build_first_state(run, job, as_template=True)
