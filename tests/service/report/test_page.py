import re

import numpy as np
import pytest

from swag_dist.service.report.page import write_report
from swag_dist.training.config.stored import folder_of
from tests.support.runs import complete, image_arrays, pack_arrays, small


@pytest.mark.usefixtures("with_figures")
def test_the_page_stands_alone_opens_with_the_verdict_and_keeps_names_as_text(tmp_path):
    x, y = image_arrays(900, 0)
    data = pack_arrays(
        tmp_path / "p", {"train": (x, np.array(["<script>a</script>", "b$\\x$", "c"])[y])}
    )
    changes = {
        "data.classes": [0, 1],
        "evaluate.shift": [0.5],
        "evaluate.geometry": 1,
        "evaluate.ranks": [0, 2],
    }
    results = complete(config := small(data, tmp_path, changes))
    write_report(folder_of(config), folder_of(config), config)
    page = (tmp_path / "run/report.html").read_text()
    assert page.index(results["verdict"]["brief"]) < page.index("<img") < page.index("<details>")
    assert page.index("Right for") < page.index("<table>")
    assert "<script" not in page and "&lt;script&gt;a" in page
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * (9 + 8)  # and examples
    assert 0 < results["ood"]["swag"]["auroc"] < 1
