"""Tries each fast path on a few prompts, and keeps the paths that give the reference's results.

Shapes: B prompts, K answers to each, T answer tokens.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from purestep.core.adapters import find_language_model
from purestep.core.snapshots import Snapshot
from purestep.models.linear import can_pack_weight
from purestep.models.pretrained import packed_path
from purestep.models.pretrained.answering import can_pack, compute_log_probs, decode, encode_images
from purestep.models.pretrained.fast_paths import PATH_DESCRIPTIONS, FastPaths
from purestep.models.pretrained.host_overhead import is_rms_norm, read_window_lengths_once_
from purestep.models.pretrained.introspection import call_forward
from purestep.models.pretrained.joined_layers import can_join_layers
from purestep.models.pretrained.logits import measure_squashing
from purestep.models.pretrained.prompts import Answers, Prompt, append_answer, collate
from purestep.models.pretrained.shared_prompt_attention import use_shared_prompt_attention_
from purestep.utils.errors import UserError, require

log = logging.getLogger("purestep")

SHARED_TOKENS = 2  # The two answers to each prompt start with so many equal tokens.
# The largest error of a log-probability, and the relative error of the gradient, that rounding explains.
_TOLERANCES = {torch.float32: (5e-4, 1e-3), torch.bfloat16: (0.25, 0.1)}


class _Results(NamedTuple):
    """What one way to run the model gives.

    Attributes:
        answers: ln p of the answers' tokens, float32 [B, K, T].
        prompts: ln p of the targets within the prompts, in one float32 vector.
        gradient: that of their sum by the watched parameters, in one float32 vector.
    """

    answers: Tensor
    prompts: Tensor
    gradient: Tensor


def find_fast_paths(model: Any, prompts: Sequence[Prompt], answers: Answers) -> FastPaths:
    """Returns the fast paths whose log-probabilities and gradient are those of the model's own `forward`.

    Each path is tried together with those that were kept before it.

    Args:
        model: a model that `prepare_model_` has prepared. It is changed, and of no use afterwards.
        prompts: of different lengths, with images if the model takes any.
        answers: two to each prompt, which part after `SHARED_TOKENS` tokens.

    Raises:
        UserError: if the model's own `forward` fails, or lets a token see later ones.
    """
    watched = _watch_few_parameters_(model)
    paths = FastPaths()
    try:
        reference = _compute_results(model, paths, prompts, answers, watched)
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

    # This path comes first, since later ones get the tower's features in place of the pixels.
    paths = replace(paths, window_lengths_once=_try_window_lengths_once_(model, prompts))
    comparison = _Comparison(model, answers, watched, reference)
    for name in (*PATH_DESCRIPTIONS, "fused_norms", "joined_layers"):
        try:
            paths, prompts = _try_path(comparison, name, paths, prompts)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A model may refuse a shortcut in any way.
            log.debug(f"The fast path {name} is off: {type(error).__name__}: {error}")
    return paths


def _watch_few_parameters_(model: Any) -> list[Tensor]:
    """Freezes all parameters but a few, and returns those few, whose gradient is compared."""
    model.requires_grad_(False)
    # Each layer's gains and biases show the gradient that reaches it, and need almost no memory. One matrix
    # stands in for them in a model that has none.
    params = list(find_language_model(model).parameters())
    vectors = [param for param in params if param.ndim == 1]
    matrices = [param for param in params if param.ndim == 2]
    return [param.requires_grad_() for param in vectors + matrices[-1:]]


def _compute_results(
    model: Any, paths: FastPaths, prompts: Sequence[Prompt], answers: Answers, watched: list[Tensor]
) -> _Results:
    with torch.enable_grad():
        log_probs = compute_log_probs(model, paths, prompts, answers)
        of_prompts = torch.cat(log_probs.prompts)
        grads = torch.autograd.grad(
            log_probs.answers.sum() + of_prompts.sum(), watched, materialize_grads=True
        )
    gradient = torch.cat([grad.flatten().float() for grad in grads])
    return _Results(log_probs.answers.detach(), of_prompts.detach(), gradient)


@dataclass(frozen=True)
class _Comparison:
    """A model, with the `reference` that its `forward` gives for the `answers` and `watched` parameters."""

    model: Any
    answers: Answers
    watched: list[Tensor]
    reference: _Results

    def check_scoring(self, paths: FastPaths, prompts: Sequence[Prompt]) -> None:
        """Raises unless the `paths` give the reference's log-probabilities and gradient for the `prompts`."""
        self._require_close(_compute_results(self.model, paths, prompts, self.answers, self.watched))

    def check_decoding(self, paths: FastPaths, prompts: Sequence[Prompt]) -> None:
        """Raises unless decoding the `prompts` by the `paths` has the reference's log-probabilities."""
        tokens = self.answers.tokens.flatten(0, 1)
        log_probs = torch.zeros_like(tokens, dtype=torch.float32)

        def choose_the_answers(logits: Tensor, indices: Tensor, position: int) -> Tensor:
            chosen = tokens[indices, position]
            log_probs[indices, position] = logits.log_softmax(-1).gather(1, chosen[:, None])[:, 0]
            return chosen

        _, count, length = self.answers.tokens.shape
        if paths.joined_layers:  # Otherwise answers as short as these would never get to them.
            with torch.no_grad():
                packed_path.decode(
                    self.model,
                    paths,
                    prompts,
                    [],
                    choose_the_answers,
                    count,
                    length,
                    graphs=None,
                    merging_position=0,
                )
        else:
            decode(self.model, paths, prompts, [], choose_the_answers, count, length)
        of_answers = log_probs.view_as(self.answers.tokens) * self.answers.scored
        self._require_close(self.reference._replace(answers=of_answers))

    def _require_close(self, results: _Results) -> None:
        reference = self.reference
        absolute, relative = _TOLERANCES[self.model.dtype]
        errors = [(results.answers - reference.answers).flatten(), results.prompts - reference.prompts]
        largest = torch.cat(errors).abs().max()
        require(largest <= absolute, f"a log-probability is off by {largest:.2g}")
        error = (results.gradient - reference.gradient).norm() / reference.gradient.norm()
        require(error <= relative, f"the gradient is off by {error:.2g} of its norm")


def _try_path(
    comparison: _Comparison, name: str, paths: FastPaths, prompts: Sequence[Prompt]
) -> tuple[FastPaths, Sequence[Prompt]]:
    """Returns the paths with the one of this `name` on, and the prompts on which to try the next.

    It raises unless that path gives the reference's results.
    """
    model, answers = comparison.model, comparison.answers
    paths = replace(paths, **{name: True})  # type: ignore[arg-type]
    if name == "tower_once":
        with torch.no_grad():
            prompts = encode_images(model, paths, prompts)
        require(any(prompt.features for prompt in prompts), "the model takes no images")
        comparison.check_scoring(paths, prompts)
    elif name == "answer_logits":
        sequence = append_answer(prompts[0], answers.tokens[0, 0], model.config.is_encoder_decoder)
        with torch.no_grad():
            paths = replace(paths, squashing=measure_squashing(model, collate([sequence])))
        comparison.check_scoring(paths, prompts)
    elif name == "batching":
        comparison.check_scoring(paths, prompts)
    elif name == "key_value_cache":
        comparison.check_decoding(paths, prompts)
    elif name == "packing":
        require(paths.answer_logits, "it needs the model's last hidden states")
        require(can_pack(model, paths, prompts, answers.tokens[0].numel()), "its window is too short")
        use_shared_prompt_attention_(find_language_model(model).config)
        # A batch that is too long for packing takes the other paths, through the attention that is on now.
        comparison.check_scoring(replace(paths, packing=False), prompts)
        comparison.check_scoring(paths, prompts)
        comparison.check_decoding(paths, prompts)
    elif name == "joined_layers":
        require(paths.packing and can_pack_weight(model.get_output_embeddings().weight), "it is for a CPU")
        require(can_join_layers(find_language_model(model)), "the model has other modules than Llama")
        comparison.check_decoding(paths, prompts)
    else:
        assert name == "fused_norms", "it has no check"
        require(paths.packing, "only the packed path decodes with them")
        require(any(map(is_rms_norm, find_language_model(model).modules())), "the model has no such norms")
        comparison.check_decoding(paths, prompts)
    return paths, prompts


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
