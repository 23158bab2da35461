"""Maturin's build, with the command's own binary added to the package."""

import argparse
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


def build_wheel(folder: str, config_settings: Any = None, metadata_directory: Any = None) -> str:
    _build_command(config_settings)
    return maturin.build_wheel(folder, config_settings, metadata_directory)


def build_editable(folder: str, config_settings: Any = None, metadata_directory: Any = None) -> str:
    _build_command(config_settings)
    return maturin.build_editable(folder, config_settings, metadata_directory)


def _build_command(config_settings: Any) -> None:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("-F", "--features", default="")
    asked, _ = parser.parse_known_args(maturin.get_maturin_pep517_args(config_settings))
    # With both packages named, the extension module reuses every dependency.
    line = "cargo build --release -p lowwater-cli -p lowwater-py --bin lowwater"
    line += f" --features={asked.features} --message-format json-render-diagnostics"
    messages = subprocess.run(line.split(), stdout=subprocess.PIPE, check=True).stdout.splitlines()
    [binary] = filter(None, (json.loads(message).get("executable") for message in messages))
    target = Path("python", "lowwater", "_command")
    # A running binary cannot be written to.
    target.unlink(missing_ok=True)
    shutil.copy(binary, target)
