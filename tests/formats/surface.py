"""The names that the docs show to programs. `python -m tests.formats.surface` prints them as JSON."""

import ast
import json
import re
from pathlib import Path

import typer

import swag_dist
from swag_dist.cli.main import app
from swag_dist.training.config.load import flatten, validate


def parameters(function):
    if any(ast.unparse(decorator) == "property" for decorator in function.decorator_list):
        return []
    for argument in ast.walk(function.args):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    return [
        word for word in ast.unparse(function.args).split(", ") if word not in ("self", "cls", "")
    ]


def python_calls():
    """The parameters of each call in the API reference. It reads the source, which may need a framework."""
    root, calls = Path(swag_dist.__file__).parents[1], {}
    for section in (root / "docs/reference/api.md").read_text().split("\n## ")[1:]:
        owner = section.split("`")[1]
        module, _, name = re.findall(r"(?m)^::: (\S+)", section)[-1].rpartition(".")
        body = ast.parse((root / f"{module.replace('.', '/')}.py").read_text()).body
        node = next(node for node in body if getattr(node, "name", None) == name)
        for function in node.body if isinstance(node, ast.ClassDef) else [node]:
            if isinstance(function, ast.FunctionDef):
                called = owner.rpartition(".")[2] if function.name == "__init__" else function.name
                calls[f"{owner}:{called}"] = parameters(function)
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
