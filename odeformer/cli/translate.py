"""`odeformer translate`."""

from argparse import Namespace

from odeformer.cli.output import report
from odeformer.cli.using import open_model, texts_of


def run(arguments: Namespace) -> None:
    model = open_model(arguments)
    texts = texts_of(arguments)
    results = model.translate(texts, beam=arguments.beam)
    if arguments.json:
        pairs = zip(texts, results, strict=True)
        report(arguments, [{"input": text, "translation": result} for text, result in pairs])
    else:
        print(*results, sep="\n", file=arguments.stdout)
