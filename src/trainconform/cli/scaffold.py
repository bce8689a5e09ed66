"""Renders the templates beside this module and writes the results into a project, for `init` and `ci`.

Users go on to edit those files, so none is overwritten without --force.
"""

import json
import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from trainconform.contract.errors import UsageError
from trainconform.reports.terminal import Terminal
from trainconform.runner.files import write_text


def render(template: str, **values: object) -> str:
    environment = Environment(
        loader=PackageLoader("trainconform.cli"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        # Jinja's usual braces would clash with GitHub's own expressions, which are written ${{ ... }}.
        variable_start_string="<<",
        variable_end_string=">>",
    )
    # A JSON string is also a valid string in YAML, TOML and Python, so one filter quotes for all templates.
    environment.filters |= {"quoted": lambda value: json.dumps(value, ensure_ascii=False), "shell": shlex.join}
    return environment.get_template(f"{template}.jinja").render(values)


def write_files(folder: Path, files: Mapping[str, str], *, force: bool) -> None:
    """Writes the files by their names. If one exists with other contents, none is written without `force`."""
    try:
        to_write = {
            folder / name: text
            for name, text in files.items()
            if not ((folder / name).is_file() and (folder / name).read_bytes() == text.encode())
        }
        if (existing := [str(path) for path in to_write if os.path.lexists(path)]) and not force:
            raise UsageError(f"{', '.join(existing)} exists, so nothing was written; --force overwrites")
        for path, text in to_write.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, text)
    except OSError as error:
        raise UsageError(f"cannot write into {folder}: {error.strerror}") from None
    for name in files:
        Terminal().say(f"{'Wrote' if folder / name in to_write else 'Up to date:'} {name}")
