"""The shortcuts that a run may take in place of the model's own `forward`."""

import json
from dataclasses import asdict, dataclass

from purestep.models.pretrained.logits import Squashing

MEANINGS = {
    "tower_once": "the vision tower once for each prompt",
    "answer_logits": "logits at answers only, in chunks",
    "batching": "padded batches",
    "key_value_cache": "decoding with transformers' cache",
    "packing": "a shared prompt and packed attention",
}


@dataclass(frozen=True)
class FastPaths:
    """With none of them, each prompt goes through `forward` alone with each answer. That is the reference."""

    tower_once: bool = False
    answer_logits: bool = False
    batching: bool = False
    key_value_cache: bool = False
    packing: bool = False
    # These two spare only the host's time beside a GPU, so they aren't announced. See `launches.py`.
    fused_norms: bool = False
    window_lengths_once: bool = False
    squashing: Squashing = Squashing()

    def names(self) -> list[str]:
        """Returns the names of those that are on."""
        return [name for name in MEANINGS if getattr(self, name)]

    def describe(self) -> str:
        taken = "; ".join(MEANINGS[name] for name in self.names()) or "none"
        others = "; ".join(meaning for name, meaning in MEANINGS.items() if name not in self.names())
        return f"Fast paths that equal the model's own forward: {taken}." + (
            f" Off: {others}." if others else ""
        )

    def to_json(self) -> bytes:
        return json.dumps(asdict(self), indent=1).encode()

    @staticmethod
    def from_json(content: bytes) -> "FastPaths":
        fields = json.loads(content)
        return FastPaths(**fields | {"squashing": Squashing(*fields["squashing"])})
