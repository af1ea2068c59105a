"""Fine-tunes a pretrained language or vision-language model, by cross-entropy and by rewards.

`vlm.py` has the settings that a run's stages share. The two tasks are in `vlm_cross_entropy.py` and
`vlm_policy_gradient.py`, on the base class of `vlm_task.py`. An example goes from `examples.py` through
`chat.py`, which makes its tokens, to the functions of `purestep.models.pretrained`.
"""
