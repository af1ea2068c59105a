"""Tries each fast path on a few prompts, and keeps those that give the reference's results."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purestep.core.adapters import language_model
from purestep.core.snapshots import Snapshot
from purestep.models.pretrained import shared_prompt_attention
from purestep.models.pretrained.answering import can_pack, decode, encode_images, log_probabilities
from purestep.models.pretrained.fast_paths import MEANINGS, FastPaths
from purestep.models.pretrained.host_overhead import is_rms_norm, read_window_lengths_once_
from purestep.models.pretrained.introspection import call_forward
from purestep.models.pretrained.logits import measure_squashing
from purestep.models.pretrained.prompts import Answers, Prompt, append_answer, collate
from purestep.utils.errors import UserError, require

log = logging.getLogger("purestep")

SHARED_TOKENS = 2  # The probe's two answers to a prompt start with so many equal tokens.
# The largest error of a log-probability, and the relative error of the gradient, that rounding explains.
_TOLERANCES = {torch.float32: (5e-4, 1e-3), torch.bfloat16: (0.25, 0.1)}


class _Results(NamedTuple):
    answers: Tensor  # ln p, [B, K, T]
    prompts: Tensor  # ln p of the prompts' own targets
    gradient: Tensor


def find_fast_paths(model: Any, prompts: Sequence[Prompt], answers: Answers) -> FastPaths:
    """Returns the fast paths whose log-probabilities and gradient are those of the model's own `forward`.

    It changes the model, which is of no use afterwards. Each path is tried together with those before it.

    Args:
        prompts: of different lengths, with images if the model takes any.
        answers: two to each prompt, which part after `SHARED_TOKENS` tokens.
    """
    model.requires_grad_(False)
    # Each layer's gains and biases show the gradient that reaches it, and need almost no memory. One matrix
    # stands in for them in a model that has none.
    params = list(language_model(model).parameters())
    last_matrix = [x for x in params if x.ndim == 2][-1:]
    watched = [x.requires_grad_() for x in [*(x for x in params if x.ndim == 1), *last_matrix]]
    paths = FastPaths()
    try:
        reference = _compute(model, paths, prompts, answers, watched)
    except (torch.OutOfMemoryError, UserError):
        raise
    except Exception as error:
        raise UserError(
            f"This model's own forward pass fails on its processor's output: {type(error).__name__}: {error}"
        ) from error
    first, second = reference.answers[:, :, :SHARED_TOKENS].unbind(1)
    require(
        (first - second).abs().max() <= _TOLERANCES[model.dtype][0],
        "This model's prediction of a token depends on the tokens after it, so cross-entropy would teach it "
        "to copy. Use a model that generates text.",
    )

    # It comes first, since later paths get the tower's features in place of the pixels.
    paths = replace(paths, window_lengths_once=_try_window_lengths_once_(model, prompts))
    for name in (*MEANINGS, "fused_norms"):
        try:
            paths, prompts = _try_path(model, paths, name, prompts, answers, watched, reference)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A model may refuse a shortcut in any way.
            log.debug(f"The fast path {name} is off: {type(error).__name__}: {error}")
    return paths


def _try_window_lengths_once_(model: Any, prompts: Sequence[Prompt]) -> bool:
    """Makes the vision tower read its windows' lengths on the host, and returns whether that works.

    If it does, the model keeps the hooks, so that the comparisons that follow run with them.
    """
    snapshot = Snapshot(model)
    if model.device.type == "cpu" or not read_window_lengths_once_(model):
        return False
    try:
        with torch.no_grad():
            call_forward(model, collate(prompts[:1]))
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        snapshot.restore()
        return False
    return True


def _try_path(
    model: Any,
    paths: FastPaths,
    name: str,
    prompts: Sequence[Prompt],
    answers: Answers,
    watched: list[Tensor],
    reference: _Results,
) -> tuple[FastPaths, Sequence[Prompt]]:
    """Raises unless the path gives the reference. Returns the paths with it, and the next's prompts."""
    paths = replace(paths, **{name: True})  # type: ignore[arg-type]
    if name == "tower_once":
        with torch.no_grad():
            prompts = encode_images(model, paths, prompts)
        require(any(prompt.features for prompt in prompts), "the model takes no images")
    if name == "answer_logits":
        sequence = append_answer(prompts[0], answers.tokens[0, 0], model.config.is_encoder_decoder)
        with torch.no_grad():
            paths = replace(paths, squashing=measure_squashing(model, collate([sequence])))
    if name == "packing":
        require(paths.answer_logits, "it needs the model's last hidden states")
        require(can_pack(model, paths, prompts, answers.tokens[0].numel()), "its window is too short")
        shared_prompt_attention.switch_on_(language_model(model).config)
        # A batch that is too long for packing takes the other paths, through the attention that is on now.
        _require_equal(
            model, _compute(model, replace(paths, packing=False), prompts, answers, watched), reference
        )

    if name == "fused_norms":
        require(paths.packing, "only the packed path decodes with them")
        require(any(map(is_rms_norm, language_model(model).modules())), "the model has no such norms")

    if name not in ("key_value_cache", "fused_norms"):
        _require_equal(model, _compute(model, paths, prompts, answers, watched), reference)
    if name in ("key_value_cache", "packing", "fused_norms"):
        _require_equal(model, reference._replace(answers=_decode(model, paths, prompts, answers)), reference)
    return paths, prompts


def _compute(
    model: Any, paths: FastPaths, prompts: Sequence[Prompt], answers: Answers, watched: list[Tensor]
) -> _Results:
    with torch.enable_grad():
        log_probs = log_probabilities(model, paths, prompts, answers)
        of_prompts = torch.cat(log_probs.prompts)
        grads = torch.autograd.grad(
            log_probs.answers.sum() + of_prompts.sum(), watched, materialize_grads=True
        )
    gradient = torch.cat([grad.flatten().float() for grad in grads])
    return _Results(log_probs.answers.detach(), of_prompts.detach(), gradient)


def _decode(model: Any, paths: FastPaths, prompts: Sequence[Prompt], answers: Answers) -> Tensor:
    """Makes the decoder say the answers, and returns the log-probabilities that it had for them."""
    tokens = answers.tokens.flatten(0, 1)
    log_probs = torch.zeros_like(tokens, dtype=torch.float32)

    def choose(logits: Tensor, indices: Tensor, position: int) -> Tensor:
        chosen = tokens[indices, position]
        log_probs[indices, position] = logits.log_softmax(-1).gather(1, chosen[:, None])[:, 0]
        return chosen

    decode(model, paths, prompts, [], choose, *answers.tokens.shape[1:])
    return log_probs.view_as(answers.tokens) * answers.scored


def _require_equal(model: Any, results: _Results, reference: _Results) -> None:
    absolute, relative = _TOLERANCES[model.dtype]
    errors = torch.cat([(results.answers - reference.answers).flatten(), results.prompts - reference.prompts])
    require(errors.abs().max() <= absolute, f"a log-probability is off by {errors.abs().max():.2g}")
    error = (results.gradient - reference.gradient).norm() / reference.gradient.norm()
    require(error <= relative, f"the gradient is off by {error:.2g} of its norm")
