"""`odeformer generate`."""

from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from odeformer.errors import UsageError
from odeformer.files.output import report
from odeformer.printing import printable
from odeformer.tasks.common.labelling import with_cuts
from odeformer.tasks.text.language.generation import Piece, longest_prompt, prompt_ids
from odeformer.tasks.text.language.model import LanguageModel

_DRAWS = ("temperature", "top_k", "top_p", "seed")
_CONTINUING = ("max_new_tokens", "rounds", "settle", "chat", "show_rounds")
_SEPARATOR = "\n---\n"
_SHADES = (231, 230, 229, 228, 221, 215, 209, 203)  # of a terminal's 256 colours, white to red


def generate(arguments: Namespace, model: LanguageModel) -> None:
    _continue(arguments, model, arguments.prompt or [""], _given(arguments, *_DRAWS, *_CONTINUING))


def fill_gaps(arguments: Namespace, model: Any) -> None:
    prompts = arguments.prompt or [""]
    for name in _given(arguments, *_CONTINUING):
        raise UsageError(f"This model fills gaps, and does not take --{name}.")
    texts = model.generate(prompts, **_given(arguments, *_DRAWS))
    if arguments.json:
        report(arguments, [{"prompt": p, "text": t} for p, t in zip(prompts, texts, strict=True)])
    else:
        print(*texts, sep="\n", file=arguments.stdout)


def _given(arguments: Namespace, *names: str) -> dict[str, Any]:
    values = {name: getattr(arguments, name) for name in names}
    return {name: v for name, v in values.items() if v is not None and v is not False}


def _continue(
    arguments: Namespace, model: LanguageModel, prompts: list[str], given: dict[str, Any]
) -> None:
    if arguments.chat and not arguments.prompt:
        raise UsageError("--chat needs a --prompt.")
    looped = model.config.rounds is not None
    if given.pop("show_rounds", False) and not looped:
        raise UsageError("This model has no rounds to show. Train one with --model.rounds 6.")
    rows: list[Iterable[Piece]]
    if len(prompts) == 1:
        rows = [model.stream(prompts[0], with_rounds=True, **given)]
    else:
        rows = model.generate(prompts, with_rounds=True, **given)
    starts = [""] * len(prompts) if arguments.chat else prompts
    if arguments.json:
        documents = []
        for prompt, start, row in zip(prompts, starts, map(list, rows), strict=True):
            tokens, rounds = [piece.text for piece in row], [piece.rounds for piece in row]
            document: dict[str, Any] = {"prompt": prompt, "text": start + "".join(tokens)}
            documents.append(
                document | {"tokens": tokens, "rounds": rounds} if looped else document
            )
        most = longest_prompt(model)
        cut = {one for one in prompts if len(prompt_ids(model, one, arguments.chat)) > most}
        report(arguments, with_cuts(documents, cut, "prompt"))
        return
    for n, (start, pieces) in enumerate(zip(starts, rows, strict=True)):
        if n:
            print(_SEPARATOR, file=arguments.stdout)
        _show(arguments, start, pieces)


def _show(arguments: Namespace, start: str, pieces: Iterable[Piece]) -> None:
    stdout, counts = arguments.stdout, []
    coloured = arguments.show_rounds and stdout.isatty()
    print(start, end="", file=stdout, flush=True)
    for text, rounds in pieces:
        counts.append(rounds)
        shown = _shaded(text, rounds) if coloured else printable(text)
        print(shown, end="", file=stdout.raw, flush=True)
    print(file=stdout)
    if coloured:
        key = [_shaded(f" {n} ", n) for n in range(1, len(_SHADES) + 1)]
        print(f"\nRounds: {''.join(key)} or more", file=stdout.raw)
    elif arguments.show_rounds:
        print("\nRounds:", *counts, file=stdout)


def _shaded(text: str, rounds: int) -> str:
    shade = _SHADES[min(max(rounds, 1), len(_SHADES)) - 1]
    lines = printable(text).split("\n")  # or the colour would run to the edge
    return "\n".join(f"\x1b[30;48;5;{shade}m{line}\x1b[0m" if line else "" for line in lines)
