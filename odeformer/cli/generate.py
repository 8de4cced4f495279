"""`odeformer generate`."""

from argparse import Namespace

from odeformer.cli.output import report
from odeformer.cli.using import open_model
from odeformer.errors import UsageError
from odeformer.models.language import LanguageModel


def run(arguments: Namespace) -> None:
    model, prompts = open_model(arguments), arguments.prompt or [""]
    continues = isinstance(model, LanguageModel)
    if arguments.max_new_tokens is not None and not continues:
        raise UsageError("This model fills gaps and adds no tokens. Leave --max_new_tokens out.")
    names = ("temperature", "top_k", "top_p", "seed", "max_new_tokens")
    given = {name: value for name in names if (value := getattr(arguments, name)) is not None}
    if continues:
        given.setdefault("max_new_tokens", 200)
    if arguments.chat:
        if not continues or not arguments.prompt:
            raise UsageError("--chat needs a --prompt, and a model that continues text.")
        given["chat"] = True
    if continues and len(prompts) == 1 and not arguments.json:
        pieces = model.stream(prompts[0], **given)
        print("" if arguments.chat else prompts[0], end="", file=arguments.stdout, flush=True)
        for piece in pieces:
            print(piece, end="", file=arguments.stdout, flush=True)
        print(file=arguments.stdout)
        return
    texts = model.generate(prompts, **given)
    if arguments.json:
        report(arguments, [{"prompt": p, "text": t} for p, t in zip(prompts, texts, strict=True)])
    else:
        print(*texts, sep="\n\n---\n\n" if continues else "\n", file=arguments.stdout)
