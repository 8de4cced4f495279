"""`odeformer convert`."""

from argparse import Namespace

from odeformer.cli.claim import claimed
from odeformer.errors import UsageError
from odeformer.models import saving
from odeformer.models.base import ode_transformers
from odeformer.pretrained.convert import from_pretrained


def run(arguments: Namespace) -> None:
    out = arguments.out.expanduser()
    with claimed(out):
        if any((out / name).exists() for name in (*saving.FILES, "config.yaml")):
            raise UsageError(f"{out} already holds a model. Choose another --out.")
        names = ("weight_sets", "sandwich", "revision")
        model = from_pretrained(
            arguments.name, **{name: getattr(arguments, name) for name in names}
        )
        model.save_pretrained(out)
    part, weights = ode_transformers(model)[0], sum(p.numel() for p in model.parameters())
    print(
        f"Wrote {out}: {weights:,} parameters, with {part.weight_sets} weight set(s) over a depth "
        f"of {part.depth} and {len(part.before)} layer(s) on each side."
    )
    if arguments.weight_sets not in (None, part.depth):
        print(
            f"Folding costs quality. To win it back: odeformer fit --init {out} --teacher RUN ..."
        )
