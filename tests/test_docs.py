import re
import subprocess
import sys

import pytest

from tests.support.runs import ROOT


@pytest.mark.parametrize("page", ["configuration", "commands"])
def test_the_generated_references_are_up_to_date(page):
    made = subprocess.check_output([sys.executable, ROOT / f"docs/make_{page}.py"], text=True)
    assert made == (ROOT / f"docs/reference/{page}.md").read_text(), "Run: make docs"


def test_the_architecture_names_only_files_that_exist():
    page = (ROOT / "docs/explanation/architecture.md").read_text()
    paths = re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", page)
    assert len(paths) > 40
    assert not [path for path in paths if not (ROOT / "swag_dist" / path).exists()]
