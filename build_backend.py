"""Maturin's build, with the command's own binary added to the package."""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin
from maturin import (  # noqa: F401
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)


def build_wheel(*arguments: Any, **keywords: Any) -> str:
    _build_command()
    return maturin.build_wheel(*arguments, **keywords)


def build_editable(*arguments: Any, **keywords: Any) -> str:
    _build_command()
    return maturin.build_editable(*arguments, **keywords)


def _build_command() -> None:
    # With both packages named, the extension module reuses every dependency.
    line = "cargo build --release -p lowwater-cli -p lowwater-py --bin lowwater"
    line += " --message-format json-render-diagnostics"
    messages = subprocess.run(line.split(), stdout=subprocess.PIPE, check=True).stdout.splitlines()
    [binary] = filter(None, (json.loads(message).get("executable") for message in messages))
    target = Path("python", "lowwater", "_command")
    # A running binary cannot be written to.
    target.unlink(missing_ok=True)
    shutil.copy(binary, target)
