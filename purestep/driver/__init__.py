"""The effects: config, loop, processes, evaluation, checkpoints, logs and replay."""
