"""The command line. Each verb is a module of this package, which is imported only when the verb is used."""

import importlib
import os
import sys
from typing import Any, cast

import click

import opsem

_VERBS = {
    "list": "List the operators, gradients, definitions and theorems.",
    "show": "Print a definition's formula, requirements and proof status.",
    "shape": "Infer the shape of a result, on numbers or symbols.",
    "prove": "Prove operators, gradients and theorems for every size and rank.",
    "check": "Test a kernel against an operator's definition.",
    "verify": "Prove a launcher of Triton kernels for all sizes.",
    "replay": "Run a saved case again.",
    "export": "Write the tester's cases for a kernel in another language.",
    "docs": "Write the manual: a site, and a Markdown page for each operator.",
}


class WrongCall(click.ClickException):
    """A wrong call that the usage line would not explain."""

    exit_code = 2


def _beyond_us(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return f"there is not enough memory, so choose smaller shapes. {error}"
    if isinstance(error, RecursionError):
        return "the definition is nested too deeply: split it into several operators and take them one by one"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename} cannot be used ({error.strerror}): choose another path, or change its permissions"
    return str(error)


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> Any:
        return [*_VERBS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _VERBS:
            from opsem.spec.errors import did_you_mean

            hint = did_you_mean(cmd_name, _VERBS) or f": choose from {', '.join(_VERBS)}"
            if cmd_name in opsem.__all__:
                hint = f": from Python, call opsem.{cmd_name}"
            raise click.UsageError(f"there is no command {cmd_name!r}{hint}", ctx)
        return cast(click.Command, importlib.import_module(f"{__name__}.{cmd_name}").command)

    def invoke(self, ctx: click.Context) -> Any:
        from opsem.loading import LoadError
        from opsem.spec.nesting import recursing

        try:
            return recursing(super().invoke)(ctx)
        except LoadError as error:
            raise WrongCall(str(error)) from None
        except click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError:
            raise
        except (OSError, MemoryError, RecursionError) as error:
            raise WrongCall(_beyond_us(error)) from None
        except Exception:
            # Python's own status for this is 1, which would pass for a finding.
            sys.excepthook(*sys.exc_info())
            raise SystemExit(3) from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([*_VERBS.items()])


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="opsem")
def main() -> None:
    """One machine-checked definition of each tensor operator.

    The exit status is 0 if all is well, 1 for a finding and 2 for a wrong call.
    """
    # PyTorch then takes huge pages, as NumPy does. Page faults would be a third of the time of a large reference.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
