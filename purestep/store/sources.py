"""Compares the data that a run was started on with the data that is there now."""

from purestep.tasks.interface import Sources


def changed_sources(stored: Sources, current: Sources) -> dict[str, str]:
    """For each example that differs, a phrase that says how."""
    changes = {}
    for name, parts in stored.items():
        if name not in current:
            changes[name] = f"{name} is gone"
        elif current[name] != parts:
            edited = (
                part for part in {**parts, **current[name]} if parts.get(part) != current[name].get(part)
            )
            changes[name] = f"the {' and '.join(edited)} of {name} changed"
    return changes | {name: f"{name} is new" for name in current if name not in stored}


def has_same_examples(stored: Sources, current: Sources) -> bool:
    """Whether the same images lie in the same splits. Examples without an image must be equal throughout."""

    def identities(sources: Sources) -> dict[str, object]:
        return {name: parts.get("image") or dict(parts) for name, parts in sources.items()}

    return bool(stored) and identities(stored) == identities(current)
