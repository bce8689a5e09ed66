"""Recognises the files that the suite has written in a report folder, so that a run never overwrites a user's file.

They are recognised by their contents, so this also works for a report that was copied or comes from an earlier release.
"""

import json
import re
from pathlib import Path

from trainconform.contract.errors import UsageError
from trainconform.runner.files import read_text

_REPORT_KEYS = {"schema", "verdict", "trainer", "adapter", "checks"}
_CASE_KEYS = {"schema", "law", "probe", "case"}
# Every release must go on matching these, or it would refuse to replace its own report.
_BEGINNINGS = {
    "junit.xml": re.compile(r'<\?xml [^>]*>\s*<testsuites name="trainconform"'),
    "report.html": re.compile(
        r'\s*<!DOCTYPE html>.{0,500}<link rel="icon" href="data:,">\s*<title>((non-)?conformant|partial|error): ',
        re.S,
    ),
}


def was_written_by_the_suite(file: Path, name: str) -> bool:
    """Returns whether the suite wrote this file as `name`. The suite makes no links, so a link is the user's."""
    if file.is_symlink() or not file.is_file():
        return False
    try:
        text = read_text(file)
        if name in _BEGINNINGS:
            return bool(_BEGINNINGS[name].match(text))
        data = json.loads(text)
    except (UsageError, ValueError, RecursionError):
        return False
    return isinstance(data, dict) and data.keys() >= (_REPORT_KEYS if name == "report.json" else _CASE_KEYS)
