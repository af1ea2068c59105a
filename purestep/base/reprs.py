"""Makes the `repr` of an object the same in every process."""

import re


def strip_addresses(text: str) -> str:
    """Returns `text` without the memory addresses that a default `repr` holds, such as " at 0x7f3a"."""
    return re.sub(r" at 0x\w+", "", text)
