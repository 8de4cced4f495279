"""`odeformer convert`."""

from argparse import Namespace
from contextlib import suppress
from pathlib import Path

from odeformer.errors import UsageError
from odeformer.files.safe import remove_leftovers
from odeformer.pretrained.convert import from_pretrained
from odeformer.runs.folder import FILES, Folder
from odeformer.transformer import saving
from odeformer.transformer.solvers import ode_transformers


def run(arguments: Namespace) -> None:
    out = arguments.out
    with Folder(out).locked():
        replaced = _in_the_way(Folder(out), arguments)
        names = ("weight_sets", "sandwich", "revision")
        model = from_pretrained(
            arguments.name, **{name: getattr(arguments, name) for name in names}
        )
        remove_leftovers(out)
        for name in replaced:
            (out / name).unlink()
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


def _in_the_way(folder: Folder, arguments: Namespace) -> list[str]:
    """The files that may go."""
    found = [name for name in (*FILES, saving.TOKENIZER) if folder.has(name)]
    if set(found) <= {saving.CONFIG, saving.TOKENIZER}:
        with suppress(UsageError, FileNotFoundError):
            saving.read_config(folder.path)
            return found  # of a conversion that was killed before its weights
    if found and Path(arguments.name).expanduser().resolve() == folder.path.resolve():
        raise UsageError(f"{folder.path} is the model that is converted. Choose another --out.")
    if found and not arguments.overwrite:
        raise UsageError(
            f"{folder.path} already holds {', '.join(found)}. Choose another --out, or add "
            "--overwrite."
        )
    return found
