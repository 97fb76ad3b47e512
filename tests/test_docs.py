import re
import subprocess
import sys

from tests.support.runs import ROOT


def test_the_configuration_reference_is_up_to_date():
    made = subprocess.check_output([sys.executable, ROOT / "docs/make_configuration.py"], text=True)
    assert made == (ROOT / "docs/reference/configuration.md").read_text(), "Run: make docs"


def test_the_architecture_names_only_files_that_exist():
    page = (ROOT / "docs/explanation/architecture.md").read_text()
    paths = re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", page)
    assert len(paths) > 40
    assert not [path for path in paths if not (ROOT / "swag_dist" / path).exists()]
