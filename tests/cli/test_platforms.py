import subprocess
import sys

import pytest

WITHOUT_FCNTL = (
    "import sys; sys.modules['fcntl'] = None; from swag_dist.cli.main import main; main()"
)


@pytest.mark.parametrize("arguments", [["train", "digits"], ["doctor"]])
def test_on_windows_a_command_says_to_use_wsl(arguments, tmp_path):
    command = [sys.executable, "-c", WITHOUT_FCNTL, *arguments]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "run it in WSL" in done.stderr
    assert "Traceback" not in done.stderr
