import subprocess
import sys

from tests.support.runs import ROOT


def test_the_api_reference_is_up_to_date():
    made = subprocess.run(
        [sys.executable, ROOT / "docs/make_api.py"], capture_output=True, text=True
    )
    assert made.stdout == (ROOT / "docs/api.md").read_text(), "Run: make docs"
