"""`meshwright run`: its options. The work is in `integrations.script`, which imports torch."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from meshwright.cli.options import AsJson, Config, option

# All that follows the script is the script's, even `--help`.
SETTINGS = {"allow_interspersed_args": False}


def run(
    script: Annotated[Path, typer.Argument(help="A Python file that makes a trainer.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The script's own.")] = None,
    nproc: Annotated[
        int | None, option("Processes. Default: the launcher's, one per GPU, or 2.", min=1)
    ] = None,
    config: Config = None,
    as_json: AsJson = False,
) -> None:
    """Run an unchanged Trainer or TRL script on Meshwright."""
    if not script.is_file():
        raise ValueError(f"{script} is not a file; name the Python script to run")
    import meshwright as mw
    from meshwright.cli.ranks import count_ranks
    from meshwright.integrations.script import run_script

    context = mw.ParallelContext.load(config) if config else mw.ParallelContext()
    task = str(script), arguments or [], context, as_json
    ranks = count_ranks(nproc)
    try:
        if ranks == mw.world_size():
            trainers = run_script(*task)
        else:
            trainers = mw.launch(run_script, ranks, *task)[0]
    except Exception as error:
        cause = getattr(error, "original", None) or error
        if (status := getattr(cause, "status", None)) is None:
            raise
        raise typer.Exit(status) from None
    if mw.rank() == 0 and not trainers:
        print(f"warning: {script} made no Hugging Face trainer to parallelise", file=sys.stderr)
    if mw.rank() == 0 and as_json:
        print(json.dumps({"script": str(script), "nproc": ranks, "trainers": trainers}))
