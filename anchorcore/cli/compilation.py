"""The ``compile`` command."""

from typing import Annotated

import typer

from anchorcore._extras import require_extra
from anchorcore_backends.engines.loading import load_precompiler


def compile_loops(
    float64: Annotated[
        bool, typer.Option("--float64", help="Also compile for float64, which Python lists become.")
    ] = False,
) -> None:
    """Compile the loops of the fast extra ahead of time.

    Run it when you build a container image. The loops are written beside the package, or to
    NUMBA_CACHE_DIR if that is set, and the directory may then be read-only.
    """
    try:
        with require_extra("fast"):
            precompile = load_precompiler()
        directory = precompile.prepare_image_directory()
        for name in precompile.compile_loops(["float32", *["float64"] * float64], directory):
            print(f"compiled {name}", flush=True)
    except RuntimeError as error:
        typer.echo(f"error: cannot compile the loops: {error}", err=True)
        raise typer.Exit(2) from None
    except OSError as error:
        advice = "Set NUMBA_CACHE_DIR to a directory that only you can write to"
        typer.echo(f"error: cannot write the compiled loops: {error}. {advice}", err=True)
        raise typer.Exit(2) from None
    print(f"The loops are in {directory}")
