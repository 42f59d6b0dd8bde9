"""Open the notebooks in JupyterLab."""

import argparse
import shutil
import sys
from pathlib import Path

from workbench.storage import get_bundled_directory, is_wheel_install, write_file

DEFAULT_DIRECTORY = Path("workbench-notebooks")
TOUR_NOTEBOOK = "01_tour.ipynb"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Copy the notebooks that FOLDER lacks into it, and open it in JupyterLab, on this machine's loopback "
        "address and behind Jupyter's token. No file in FOLDER is ever replaced."
    )
    parser.add_argument(
        "directory",
        nargs="?",
        type=Path,
        metavar="FOLDER",
        help=f"default: {DEFAULT_DIRECTORY}, or in a checkout its own notebooks",
    )
    parser.add_argument("--port", type=int, metavar="N", help="default: 8888, or the next that is free")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    parser.add_argument(
        "--allow-root", action="store_true", help="let Jupyter run as root, as in a container"
    )


def run(options: argparse.Namespace) -> None:
    directory = prepare_notebook_directory(options.directory)
    # Command-line settings override a Jupyter configuration that would expose the server to the network.
    arguments = [f"--ServerApp.root_dir={directory.resolve()}", "--ServerApp.ip=127.0.0.1"]
    arguments += [f"--LabApp.default_url=/lab/tree/{TOUR_NOTEBOOK}"]
    arguments += [] if options.port is None else [f"--ServerApp.port={options.port}"]
    arguments += ["--no-browser"] * options.no_browser + ["--allow-root"] * options.allow_root
    sys.stdout.flush()

    from jupyterlab.labapp import LabApp

    LabApp.launch_instance(arguments)  # type: ignore[no-untyped-call]


def prepare_notebook_directory(requested: Path | None) -> Path:
    """Return the directory to open, after copying the missing notebooks into it."""
    if requested is None and not is_wheel_install():
        return get_bundled_directory("notebooks")
    directory = requested or DEFAULT_DIRECTORY
    if directory.exists() and not directory.is_dir():
        raise ValueError(f"FOLDER must be a directory, but {directory} is a file")
    directory.mkdir(parents=True, exist_ok=True)
    notebooks = sorted(get_bundled_directory("notebooks").glob("*.ipynb"))
    missing = [path for path in notebooks if not (directory / path.name).exists()]
    for path in missing:
        with write_file(directory / path.name, None) as temporary_path:
            shutil.copyfile(path, temporary_path)
    print(f"Notebooks in {directory}: {len(missing)} copied, {len(notebooks) - len(missing)} of yours kept.")
    return directory
