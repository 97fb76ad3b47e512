import subprocess
import sys

import pytest

from tests.support.runs import ROOT


@pytest.mark.parametrize("page", ["api", "configuration"])
def test_a_generated_page_is_up_to_date(page):
    made = subprocess.check_output([sys.executable, ROOT / f"docs/make_{page}.py"], text=True)
    assert made == (ROOT / f"docs/{page}.md").read_text(), "Run: make docs"
