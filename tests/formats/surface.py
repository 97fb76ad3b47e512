"""Describes what programs can depend on: `python -m tests.formats.surface` prints it as JSON."""

import inspect
import json

import typer

import swag_dist
from swag_dist import errors
from swag_dist.cli.main import app
from swag_dist.config.load import flatten, validate
from swag_dist.data.index import Spec
from swag_dist.distributed.aggregator import PooledShare
from swag_dist.distributed.mesh import Mesh
from swag_dist.posterior.summary import Summary
from swag_dist.prediction.inputs import InputOptions

# Public objects hand these out, or take them.
REACHABLE = [Mesh, PooledShare, Summary, InputOptions]


def _parameters(function):
    return [
        {
            "name": p.name,
            "kind": p.kind.name,
            "default": None if p.default is p.empty else repr(p.default),
        }
        for p in inspect.signature(function).parameters.values()
    ]


def _members(kind):
    members = {}
    for name in [*dir(kind), *getattr(kind, "__dataclass_fields__", ())]:
        member = getattr(kind, name, None)
        ours = inspect.isroutine(member) and str(getattr(member, "__module__", "")).startswith(
            "swag_dist"
        )
        if not name.startswith("_") or (name == "__init__" and kind not in REACHABLE[:3]):
            members[name] = _parameters(member) if ours else []
    return members


def python_names():
    """The members of each class and function, under the name by which it is imported."""
    objects = [getattr(swag_dist, name) for name in swag_dist.__all__]
    objects += [
        kind
        for kind in vars(errors).values()
        if inspect.isclass(kind) and issubclass(kind, Exception)
    ]
    return {
        f"{item.__module__}.{item.__name__}": _members(item)
        if inspect.isclass(item)
        else {"": _parameters(item)}
        for item in [*objects, *REACHABLE]
    }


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
        "python": python_names(),
        "spec_fields": list(Spec.model_fields),
        "commands": commands(),
        "config": config_defaults(),
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
