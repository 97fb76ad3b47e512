"""The names that the docs show to programs. `python -m tests.formats.surface` prints them as JSON."""

import ast
import json
import re
from pathlib import Path

import typer

import swag_dist
from swag_dist.cli.main import app
from swag_dist.training.config.load import flatten, validate


def python_calls():
    """The parameters of each call in the API reference, with their defaults."""
    page, calls = (Path(swag_dist.__file__).parents[1] / "docs/api.md").read_text(), {}
    for section in page.split("\n## ")[1:]:
        owner = section.split("`")[1]
        for name, listed in re.findall(r"(?m)^(?:### `)?(\w+)(\(.*\))?`?$", section):
            arguments = ast.parse(f"def f{listed or '()'}: ...").body[0].args
            calls[f"{owner}:{name}"] = [own for own in ast.unparse(arguments).split(", ") if own]
    return calls


def commands():
    """Each command's arguments in order, and its flags with their defaults."""
    described = {}
    for name, command in typer.main.get_command(app).commands.items():
        options = [p for p in command.params if p.param_type_name == "option"]
        described[name] = {
            "arguments": [p.name for p in command.params if p not in options],
            "flags": {p.opts[0]: "required" if p.required else str(p.default) for p in options},
        }
    return described


def config_defaults():
    tree = {"data": {"source": "digits"}, "sweep": {"space": {"swag.lr": [0.1]}}}
    return flatten(validate(tree).model_dump())


def surface():
    return {
        "exports": sorted(swag_dist.__all__),
        "python": python_calls(),
        "commands": commands(),
        "config": config_defaults(),
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
