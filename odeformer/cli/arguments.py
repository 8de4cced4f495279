"""The subcommands and their own flags. Dotted flags are left for the subcommand to read."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from odeformer import __version__
from odeformer.cli.demos import DEMOS
from odeformer.cli.fit_help import HELP
from odeformer.runs.words import config_flags, number_or_text

_SOLVER = "--solver.method, .steps, .rtol, .atol, .gradient and so on override the stored solver."
_DATA = (
    "It uses the run's own data unless --data or --data.* say otherwise, and takes --trainer.* "
    "such as --trainer.accelerator. A run of your own task class needs --model with its path."
)
_ENCODING = "of files, standard input and standard output (default: utf-8)"
_SETTLE = "for a looped language model: a token leaves once a round moves it by less; 0 for never"
_WRITERS = ("demo", "convert", "validate", "test", "predict", "embed", "sweep", "export")
TABLE_FLAGS = (
    "text_column",
    "input_column",
    "header",
    "separator",
    "quotes",
    "sheet",
    "formats",
    "decimal",
    "date_format",
    "encoding",
)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self._negative_number_matcher = re.compile("-[^-]")  # so that "-3+4" is a text too

    def error(self, message: str) -> NoReturn:
        message = message.replace("argument ", "", 1).replace(": must", " must")
        self.exit(2, f"error: {message}. See: {self.prog} --help\n")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """`rest` holds the flags of a run's config, and `solver` the changes of its solver."""
    parser = _parser()
    if list(argv[:1]) == ["fit"] and {"-h", "--help"} & set(argv):
        print(HELP)
        parser.exit()
    if list(argv[:1]) == ["fit"]:
        return argparse.Namespace(command="fit", module="fit", rest=list(argv[1:]))

    flags, words = config_flags(argv)
    end = words.index("--") if "--" in words else len(words)
    own = [f"{word}=" if word == "--print_config" else word for word in words[:end]]
    arguments, unknown = parser.parse_known_args(own)
    texts = words[end + 1 :]
    unknown += texts
    if hasattr(arguments, "inputs") and (texts or not any(w.startswith("--") for w in unknown)):
        arguments.inputs, unknown = arguments.inputs + unknown, []  # those that follow a flag
    if unknown := unknown + ([] if hasattr(arguments, "run") else flags):
        parser.prog += f" {arguments.command}"
        parser.error(f"{arguments.command} does not take {unknown[0].partition('=')[0]}")
    changes = [flag.partition("=") for flag in flags if flag.startswith("--solver.")]
    arguments.solver = {name.removeprefix("--solver."): number_or_text(v) for name, _, v in changes}
    arguments.rest = [flag for flag in flags if not flag.startswith("--solver.")]
    return arguments


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="odeformer", description="Train and use transformers whose depth is an ODE solve."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, module: str, text: str, *, data: bool | None) -> argparse.ArgumentParser:
        """`data` is None for a command that takes no run folder."""
        command = commands.add_parser(
            name,
            help=text,
            description=text[0].upper() + text[1:] + ".",
            epilog=None if data is None else f"{_SOLVER} {_DATA if data else ''}",
            allow_abbrev=False,
        )
        command.set_defaults(module=module)
        if data is not None:
            nargs = "?" if module == "evaluate" else None
            command.add_argument("run", type=_path, nargs=nargs, metavar="RUN", help="a run folder")
            command.add_argument("--json", action="store_true", help="print one JSON document")
        return command

    demo = add("demo", "demos.command", "train a small model, then show what it can do", data=None)
    demo.add_argument(
        "which",
        nargs="?",
        choices=DEMOS,
        default=next(iter(DEMOS)),
        help="; ".join(f"{name}: {text}" for name, text in DEMOS.items()) + " (default: the first)",
    )
    demo.add_argument("--out", type=_path, help="the run folder (default: a new one under runs/)")
    add("fit", "fit", "train a model into a run folder", data=None)
    convert = add("convert", "convert", "turn a model of transformers into a run folder", data=None)
    convert.add_argument("name", metavar="NAME", help="a folder, or a name on the Hugging Face Hub")
    convert.add_argument("--out", type=_path, required=True, metavar="RUN", help="a new folder")
    convert.add_argument("--weight_sets", type=int, help="merge the inner layers into this many")
    convert.add_argument("--sandwich", type=int, default=0, help="layers to keep on each side")
    convert.add_argument("--revision", help="a branch, tag or commit on the Hub")

    for name, part in {"validate": "validation", "test": "test"}.items():
        scoring = add(name, "evaluate", f"score a run on its {part} data", data=True)
        scoring.add_argument(
            "--ckpt_path", type=_path, help="score this checkpoint; RUN may then be left out"
        )
        scoring.add_argument(
            "--print_config", nargs="?", metavar="skip_default", help="print the settings, and stop"
        )
        _add_rounds(scoring)
        scoring.add_argument("--settle", type=float, help=_SETTLE)
        scoring.add_argument(
            "--plot",
            type=_picture,
            help="for a classifier's confusion (default: RUN/confusion.png)",
        )

    predict = add("predict", "using", "give the model's answers for new inputs", data=False)
    _add_inputs(predict)
    _add_rounds(predict)
    predict.add_argument("--plot", type=_picture, help="a .png or .svg file that draws the answers")
    predict.add_argument(
        "--horizon", help="for a series, forecast this far ahead, such as 12 or 96h"
    )
    predict.add_argument(
        "--samples", type=int, help="for a problem, up to so many different answers"
    )
    predict.epilog += " A task of your own needs --model with its path."  # type: ignore[operator]
    predict.add_argument("--out", type=_path, help="a .csv or .tsv file for the rows and answers")
    embed = add("embed", "using", "write a vector for each image or text", data=False)
    _add_inputs(embed)
    embed.add_argument("--out", type=_path, required=True, help="a .npy file")

    generate = add("generate", "using", "continue a text, or fill each [MASK] in it", data=False)
    generate.add_argument("--prompt", action="append", help="repeat it for a batch")
    generate.add_argument("--chat", action="store_true", help="reply to each prompt, as in a chat")
    generate.add_argument("--max_new_tokens", type=int, help="default: 200")
    generate.add_argument(
        "--temperature",
        type=float,
        help="0 is greedy (default: the model's own, else 1; for gaps and chat, 0)",
    )
    generate.add_argument("--top_k", type=int, help="draw from this many likeliest tokens")
    generate.add_argument("--top_p", type=float, help="draw from this share of the probability")
    generate.add_argument("--seed", type=int, help="for the same text each time")
    generate.add_argument("--rounds", type=int, help="for a looped model: the most for a token")
    generate.add_argument("--settle", type=float, help=_SETTLE)
    generate.add_argument("--show_rounds", action="store_true", help="how many each token took")

    translate = add("translate", "using", "translate sentences", data=False)
    translate.add_argument("inputs", nargs="*", metavar="TEXT", help="default: standard input")
    translate.add_argument("--file", type=_path, help="a file with a sentence on each line")
    translate.add_argument("--encoding", default="utf-8", help=_ENCODING)
    translate.add_argument("--beam", type=int, default=4, help="1 is greedy (default: 4)")

    gradcheck = add("gradcheck", "gradcheck", "measure each gradient mode's error", data=True)
    gradcheck.add_argument("--samples", type=int, default=8, help="in the batch (default: 8)")

    sweep = add("sweep", "sweep", "trade quality against compute", data=True)
    sweep.add_argument("--methods", nargs="+", metavar="METHOD", help="default: a spread of them")
    sweep.add_argument("--steps", nargs="+", type=int, help="for the fixed methods")
    sweep.add_argument("--tolerances", nargs="+", type=float, help="for the adaptive methods")
    _add_rounds(sweep, nargs="+")
    sweep.add_argument("--settle", nargs="+", type=float, help=_SETTLE)
    sweep.add_argument(
        "--part", choices=("validation", "test"), default="validation", help="the data to score"
    )
    sweep.add_argument("--max_nfe", type=float, help="a budget of evaluations")
    sweep.add_argument("--max_drop", type=float, help="a budget of quality lost, in its own unit")
    sweep.add_argument("--store", action="store_true", help="make the pick the run's solver")
    sweep.add_argument("--plot", type=_picture, help="a .png or .svg file (default: RUN/sweep.png)")

    export = add("export", "export", "write a model for another runtime, and check it", data=False)
    export.epilog += " A task of your own needs --model with its path."  # type: ignore[operator]
    export.add_argument(
        "--out", type=_path, required=True, help="a .onnx or .pt2 file, or a folder"
    )
    export.add_argument(
        "--format", choices=("onnx", "pt2", "transformers"), help="default: as --out ends"
    )

    for name in _WRITERS:
        commands.choices[name].add_argument(
            "--overwrite", action="store_true", help="replace files that it did not write"
        )
    return parser


def _add_rounds(command: argparse.ArgumentParser, nargs: str | None = None) -> None:
    add = command.add_argument
    add("--rounds", type=int, nargs=nargs, help="the most that an input or a token gets")
    add("--confidence", type=float, help="an input halts when the model is this sure; 1 for never")
    add("--check", metavar="MODULE.FUNCTION", help="says whether a problem's output is right")


def _add_inputs(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("inputs", nargs="*", metavar="INPUT", help="image files and folders, or texts")
    add("--file", type=_path, help="a file with an input on each line")
    add("--table", type=_path, help=f"read as in fit, by --data.{', .'.join(TABLE_FLAGS)}")
    add("--encoding", default="utf-8", help=_ENCODING)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _picture(text: str) -> Path:
    if not text.lower().endswith((".png", ".svg")):
        raise argparse.ArgumentTypeError(f"must end in .png or .svg, not {text}")
    return _path(text)


def writer_of(arguments: argparse.Namespace) -> str:
    """The name under which a command knows its own files. `validate` and `test` share theirs."""
    return "evaluate" if arguments.module == "evaluate" else arguments.command
