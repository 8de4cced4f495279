"""`--print_config`."""

from typing import TextIO

import yaml

import odeformer
from odeformer import checks, migrations
from odeformer.runs.cli import CLI
from odeformer.runs.config import CLASSES, Config, settings_of
from odeformer.tasks.common.spec import SIZES


def print_config(cli: CLI, config: Config, options: str, file: TextIO) -> None:
    """With its defaults, but for those that would override what follows from the data."""
    skipped = [option for option in options.split(",") if option]
    for option in skipped:
        checks.one_of("option of --print_config", option, ("skip_default", "skip_null"))

    def shown(key: str, given: Config, hidden: tuple[str, ...]) -> Config:
        defaults, settings = cli.completed(key, {}), cli.completed(key, given)
        if "skip_default" in skipped:
            settings = {k: v for k, v in settings.items() if v != defaults.get(k)}
        if "skip_null" in skipped:
            settings = {k: v for k, v in settings.items() if v is not None}
        return {k: v for k, v in settings.items() if k in given or k not in hidden}

    whole: Config = ({} if "skip_default" in skipped else {"seed_everything": 0}) | config
    whole["trainer"] = shown("trainer", config["trainer"], ("check_val_every_n_epoch",))
    for key in filter(config.get, CLASSES):
        name = config[key]["class_path"]
        from_data = key == "model" and "data" in config and name in odeformer.__all__
        settings = shown(key, settings_of(config, key), SIZES if from_data else ())
        whole[key] = {"class_path": name, "init_args": settings}
    yaml.safe_dump(migrations.stamp(whole), file, sort_keys=False, allow_unicode=True)
