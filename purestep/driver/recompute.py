from purestep.core.state import TrainState
from purestep.driver.job import Job
from purestep.driver.run import Run
from purestep.driver.stage_state import build_first_state, restore_state

starting_state = build_first_state  # SHIM


def state_at(run: Run, job: Job, template: TrainState, step: int) -> TrainState:  # TEMP
    return restore_state(run, job, step, template)
