"""What a command hands back to be printed."""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple


class Output(NamedTuple):
    """A command's result, in both of its forms.

    Attributes:
        fields: what `--json` prints.
        text: what is printed otherwise.
        status: the exit status.
    """

    fields: Mapping[str, Any]
    text: str
    status: int = 0

    def as_json(self) -> str:
        """Returns the fields as JSON, with null for NaN and infinity, which JSON doesn't have."""
        return json.dumps(_replace_nonfinite(self.fields))


def _replace_nonfinite(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _replace_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_nonfinite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
