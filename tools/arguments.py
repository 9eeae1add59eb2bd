"""The arguments that several verbs share."""

from typing import Annotated

import typer

Source = Annotated[str, typer.Argument(metavar="CONFIG", help="A YAML file or a preset's name.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[key=value ...]", help="Changes to the config. A value is YAML.")
]
Nproc = Annotated[
    int | None,
    typer.Option(metavar="N", help="Start N local ranks. Without it: one rank, or the job of torchrun or srun."),
]
