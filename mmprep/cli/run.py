"""The `run` and `schema` commands."""

from typing import Annotated, Any

import typer

from mmprep.cli.console import make_progress, printable
from mmprep.cli.flags import Sectioned, with_flags
from mmprep.encode.settings import EncodeSettings
from mmprep.errors import SettingsError
from mmprep.ingest.settings import IngestSettings
from mmprep.jobs.options import RunOptions
from mmprep.pack.settings import PackSettings
from mmprep.settings import flag


class RunCommand(Sectioned):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """The stages' messages advise flags, which users then try here."""
        given = {argument.partition("=")[0] for argument in args}
        for kind in () if ctx.resilient_parsing else (IngestSettings, EncodeSettings, PackSettings):
            for name in kind.__struct_fields__:
                if flag(name) in given:
                    raise SettingsError(f"{flag(name)} belongs in the recipe, as `{name}: ...`")
        return super().parse_args(ctx, args)


@with_flags(without=("overwrite",))
def run(
    context: typer.Context,
    recipe: Annotated[str, typer.Argument(help="A YAML file.")],
    options: RunOptions,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Only say what would be done, why, and how much disk it needs."
        ),
    ] = False,
    overwrite: Annotated[
        bool,
        typer.Option(
            "--overwrite",
            help="Replace samples and encoded samples that are out of date, and with "
            "--retry-rejects those that lacked media. Shards are replaced even without this.",
        ),
    ] = False,
    allow_code: Annotated[
        bool, typer.Option("--allow-code", help="Run the Python files that `transform` names.")
    ] = False,
) -> None:
    """Run the three stages for a whole mixture, skipping what is current.

    The flags below override the recipe's keys. All other flags of the stages are keys only:
    where a message advises --media-root DIR, write `media_root: DIR`.
    """
    from mmprep.recipe import load_recipe, run_recipe
    from mmprep.recipe.dry_run import forecast

    sources = {name: context.get_parameter_source(name) for name in options.__struct_fields__}
    given = [name for name, source in sources.items() if source and source.name == "COMMANDLINE"]
    overrides = {name: getattr(options, name) for name in given}
    loaded = load_recipe(recipe, allow_code=allow_code, **overrides)
    if dry_run:
        print(printable(str(forecast(loaded))))
    else:
        run_recipe(loaded, make_progress())


def schema() -> None:
    """Print the JSON Schema of recipes, for editors."""
    from mmprep.recipe.schema import dump_schema

    print(dump_schema())
