"""The package version has one source."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import governor

ROOT = Path(__file__).parent.parent


def test_the_build_reads_the_version_from_the_package():
    config = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert "version" not in config["project"] and "version" in config["project"]["dynamic"]
    source = (ROOT / config["tool"]["hatch"]["version"]["path"]).read_text()
    assert re.findall(r'^__version__ = "(\d+\.\d+\.\d+)"', source, re.MULTILINE) == [governor.__version__]


def test_reading_the_version_imports_no_dependency():
    code = "import sys, governor; print(governor.__version__, *{'celery', 'redis'} & sys.modules.keys())"
    process = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert process.stdout.split() == [governor.__version__]
