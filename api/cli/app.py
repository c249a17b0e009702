"""The command line: its list of commands, and its exit codes.

Results go to standard output; progress and errors to standard error. Each command imports what it
needs when it runs, so that `--help` is quick.
"""

import gc
import sys
import traceback
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from .. import __version__
from ..core.errors import (
    ClusterError,
    SettingError,
    StampflowError,
    StampflowWarning,
    hide_credentials,
)
from . import cluster_commands, model_commands, training_commands
from .flags import refuse_peer_flags
from .options import option


class _Commands(TyperGroup):
    """Keeps credentials out of the parser's own errors, which quote the words at fault."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = hide_credentials(message)
            raise


app = typer.Typer(
    cls=_Commands,
    help="Train models on tables, with the same result on any number of workers.",
    epilog="Exit codes: 1 for bad data, 2 for a wrong flag or setting, 3 for a cluster's failure.",
    context_settings={"help_option_names": ["--help", "-h"]},
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"stampflow {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def demo(
    save: Annotated[
        Path | None, option("Only write its tables, for the examples to read.", metavar="DIR")
    ] = None,
) -> None:
    """Predict late flights, in one process and on two Ray workers, and compare the models."""
    from ..demo import run_demo, save_flights

    if save is None:
        run_demo()
    else:
        save_flights(save)


_PLAN_HELP = "Show how train would cut and schedule a network. It takes train's flags."
app.command()(training_commands.train)
app.command("plan", help=_PLAN_HELP)(training_commands.train)
app.command()(training_commands.cv)
app.command()(model_commands.predict)
app.command()(model_commands.evaluate)
app.command()(model_commands.inspect)
app.command()(model_commands.export)
app.command()(demo)
app.command("import")(model_commands.import_model)
cluster_commands.add_commands(app)


#: An error exits with the code of the first class here that it belongs to.
_EXIT_CODES = {SettingError: 2, ClusterError: 3, StampflowError: 1, Exception: 4}


def main() -> None:
    """Run a command. Only a fault in Stampflow itself, or in the user's Python, has a traceback."""
    usual_format = warnings.formatwarning

    def format_warning(message: Any, category: type[Warning], *source: Any, **more: Any) -> str:
        if issubclass(category, StampflowWarning):
            return f"warning: {message}\n"
        return usual_format(message, category, *source, **more)

    warnings.formatwarning = format_warning
    gc.set_threshold(50_000)  # At the default, collecting takes a tenth of a short command.
    try:
        refuse_peer_flags(sys.argv[1:])
        app(prog_name="stampflow")
    except (StampflowError, MemoryError, OSError) as error:
        prefix = "there is not enough memory. " if isinstance(error, MemoryError) else ""
        notes = getattr(error, "__notes__", ())
        print(hide_credentials("\n".join([f"error: {prefix}{error}", *notes])), file=sys.stderr)
        sys.exit(next(code for kind, code in _EXIT_CODES.items() if isinstance(error, kind)))
    except Exception:
        print(hide_credentials(traceback.format_exc()), end="", file=sys.stderr)
        sys.exit(_EXIT_CODES[Exception])
