"""Trains a run's stages. Start reading at `train.py`.

A command turns its arguments into a `Request` (`request.py`), and makes two calls:

    with launch(request, group) as run:    # launch.py: locks the folder, and builds the experiment
        train(run, signals)                # train.py: open, restore, loop, finish

The parts of `train`, in its order:

    checkpoint_reading.py   open: finds the latest checkpoint that is intact
    start.py, resume/       restore: starts a stage, or resumes one. `resume/resume.py` lists what is compared
    loop.py                 loop: the steps and validations. Replay runs the same loop
    recording/              the logs and checkpoints that are written meanwhile
    finish.py               finish: scores the best checkpoint on the test split

They all work on a `Run` (`run.py`), a `Job`, which is one stage ready to step (`job.py`), and that stage's
state (`stage_state.py`).
"""

import purestep.store  # noqa: F401 (it keeps jax off the GPU, and must come before clu imports jax)
