"""Prints docs/api.md. It reads the source, so that the frameworks needn't be installed."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "swag_dist"
# Each name's heading, its module, and the members that are left out.
ENTRIES = [
    ("SWAG", "library/swag", ()),
    ("Posterior", "library/posterior", ()),
    ("calibrate", "library/calibration", ()),
    ("Predictor", "prediction/predictor", ("blocks", "unseen")),
    ("select", "triage/selection", ()),
    ("audit", "triage/auditing", ()),
    ("monitor", "triage/monitoring", ()),
    ("refresh_batchnorm", "posterior/batchnorm", ()),
    ("integrations.lightning.SWAGCallback", "integrations/lightning", ()),
    ("integrations.transformers.SWAGCallback", "integrations/transformers", ()),
    ("Task", "tasks/base", ()),
    ("SwagError", "errors", ()),
]
Definition = ast.ClassDef | ast.FunctionDef


def find(module: str, name: str) -> Definition:
    body = ast.parse((PACKAGE / f"{module}.py").read_text("utf-8")).body
    return next(node for node in body if getattr(node, "name", None) == name)


def signature(name: str, function: ast.FunctionDef) -> str:
    if any(ast.unparse(own) == "property" for own in function.decorator_list):
        return name
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return f"{name}({re.sub(r'^(self|cls)(, )?', '', ast.unparse(function.args))})"


def prose(node: Definition) -> str:
    text, _, arguments = (ast.get_docstring(node) or "").partition("\nArgs:\n")
    items = re.sub(r"(?m)^    (\w+):", r"- `\1`:", arguments).replace(" " * 8, "  ")
    return f"{text}\n{items}".strip()


def section(title: str, node: Definition, hidden: tuple[str, ...]) -> Iterator[str]:
    yield f"## `swag_dist.{title}`"
    name = node.name
    if name == "SWAGCallback":  # its arguments are those of its base
        own_prose, node = prose(node), find("library/callback", "Collector")
        yield own_prose
        if "transformers" in title:
            yield "It takes the same arguments as Lightning's."
            return
    members = [own for own in node.body if isinstance(own, ast.FunctionDef)]
    if isinstance(node, ast.FunctionDef):
        members, called = [], [node]
    else:
        called = [own for own in members if own.name == "__init__" and name != "Posterior"]
    yield from (f"```python\n{signature(name, own)}\n```" for own in called)
    yield prose(node)
    for own in members:
        if prose(own) and not own.name.startswith("_") and own.name not in hidden:
            yield f"### `{signature(own.name, own)}`\n\n{prose(own)}"


def page() -> str:
    parts = [
        "# API reference",
        "`make docs` makes this page from the docstrings. [The library](library.md) is the guide.",
    ]
    for title, module, hidden in ENTRIES:
        parts += section(title, find(module, title.rpartition(".")[2]), hidden)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")
