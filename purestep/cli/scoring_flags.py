"""The flags that have an evaluation sample its texts, and reward them. They stand for gin bindings."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

from purestep.cli.flags import parse_positive_count

_SCORING_SETTINGS = ("reward_weights", "samples", "temperature", "top_k", "top_p")


def add_scoring_flags(parser: ArgumentParser) -> None:
    """Adds the flags to `parser`."""
    group = parser.add_argument_group("how texts are written and rewarded (default: as the run does)")
    group.add_argument(
        "--reward",
        type=_parse_function_name,
        action="append",
        default=[],
        metavar="MODULE.FUNCTION",
        help="a reward function, or the name of a built-in one; repeatable",
    )
    group.add_argument("--reward_weights", type=_parse_numbers, metavar="W,W,...", help="default: 1 for each")
    group.add_argument(
        "--samples", type=parse_positive_count, metavar="N", help="draw N texts for each example, for pass@k"
    )
    group.add_argument("--temperature", type=float, metavar="T", help="with --samples (default: 1)")
    group.add_argument("--top_k", type=parse_positive_count, metavar="K", help="likewise (default: no limit)")
    group.add_argument("--top_p", type=float, metavar="P", help="likewise (default: 1)")
    group.add_argument(
        "--max_new_tokens",
        type=parse_positive_count,
        metavar="N",
        help="the limit on a pretrained model's text",
    )


def make_scoring_bindings(arguments: Namespace) -> list[str]:
    """Returns the gin statements for the flags in `arguments`."""
    bindings = []
    if arguments.reward:
        modules = dict.fromkeys(name.rpartition(".")[0] for name in arguments.reward if "." in name)
        bindings += [f"import {module}" for module in modules]
        bindings.append(f"Scoring.rewards=[{', '.join(f'@{name}' for name in arguments.reward)}]")
    for name in _SCORING_SETTINGS:
        if getattr(arguments, name) is not None:
            bindings.append(f"Scoring.{name}={getattr(arguments, name)!r}")
    if bindings:
        bindings += ["import purestep.tasks.catalogue", "Stage.scoring=@Scoring()"]
    if arguments.max_new_tokens:
        bindings.append(f"Vlm.max_new_tokens={arguments.max_new_tokens}")
    return bindings


def _parse_function_name(text: str) -> str:
    if not all(part.isidentifier() for part in text.split(".")):
        raise ArgumentTypeError(
            f"{text!r} should be like my_rewards.is_correct, for a function in my_rewards.py"
        )
    return text


def _parse_numbers(text: str) -> list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} should be numbers such as 1,0.5") from None
