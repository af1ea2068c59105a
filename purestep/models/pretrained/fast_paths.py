"""The shortcuts that a run may take in place of the model's own `forward`."""

import json
from dataclasses import asdict, dataclass

from purestep.models.pretrained.logits import Squashing

# The paths that a run announces, in the order in which they are tried.
PATH_DESCRIPTIONS = {
    "tower_once": "the vision tower once for each prompt",
    "answer_logits": "logits at answers only, in chunks",
    "batching": "padded batches",
    "key_value_cache": "decoding with transformers' cache",
    "packing": "a shared prompt and packed attention",
}
_NO_SQUASHING = Squashing()


@dataclass(frozen=True)
class FastPaths:
    """The shortcuts that are on for one model. A run stores them as JSON.

    With none of them, each prompt goes through `forward` alone with each answer. That is the reference.
    The last three only spare the host's time, and aren't announced.

    Attributes:
        tower_once: the vision tower runs once for a prompt and all its answers.
        answer_logits: logits are computed only where a token is trained, and in chunks.
        batching: sequences share a padded batch.
        key_value_cache: decoding uses transformers' `generate` and its cache.
        packing: a prompt is read once for all its answers, and padding stays out of the matrix products.
        fused_norms: in packed decoding, each RMS norm is one kernel.
        window_lengths_once: the vision tower copies its windows' bounds to the host once, not in each layer.
        joined_layers: on a CPU, long answers are decoded by `joined_layers.py` and not by the model's layers.
        squashing: what the model does to its output layer's values, which `answer_logits` must do too.
    """

    tower_once: bool = False
    answer_logits: bool = False
    batching: bool = False
    key_value_cache: bool = False
    packing: bool = False
    fused_norms: bool = False
    window_lengths_once: bool = False
    joined_layers: bool = False
    squashing: Squashing = _NO_SQUASHING

    def names(self) -> list[str]:
        """Returns the names of the announced paths that are on."""
        return [name for name in PATH_DESCRIPTIONS if getattr(self, name)]

    def describe(self) -> str:
        """Returns the message that tells the user which paths are on, and which are off."""
        on = [text for name, text in PATH_DESCRIPTIONS.items() if getattr(self, name)]
        off = [text for name, text in PATH_DESCRIPTIONS.items() if not getattr(self, name)]
        message = f"Fast paths that equal the model's own forward: {'; '.join(on) if on else 'none'}."
        if off:
            message += f" Off: {'; '.join(off)}."
        return message

    def to_json(self) -> bytes:
        """Returns the content of a run's `fast_paths.json`."""
        return json.dumps(asdict(self), indent=1).encode()

    @staticmethod
    def from_json(content: bytes) -> "FastPaths":
        """Returns the paths for the `content` that `to_json` has written."""
        fields = json.loads(content)
        fields["squashing"] = Squashing(*fields["squashing"])
        return FastPaths(**fields)
