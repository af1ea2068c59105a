"""The training library: state, step, optimizers. It needs only torch and optree."""
