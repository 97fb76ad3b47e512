"""Safe YAML with limits, and without YAML 1.1's surprises."""

import re
from typing import Any

import yaml

from swag_dist.errors import UsageError
from swag_dist.redaction import redact

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_NODES = 20_000  # with aliases expanded

_INT, _FLOAT = (f"tag:yaml.org,2002:{kind}" for kind in ("int", "float"))


class _Loader(yaml.SafeLoader):
    """Reads 1e-4 as a number and 010 as ten, leaves dates as text, and refuses a key twice."""

    depth = nodes = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth, self.nodes = self.depth + 1, self.nodes + 1
        _check_limits(self.depth, self.nodes)
        node = super().compose_node(parent, index)
        self.depth -= 1
        if isinstance(node, yaml.MappingNode):
            seen = set()
            for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        None, None, f"{key.value} stands twice", key.start_mark
                    )
                seen.add(key.value)
        return node


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in pairs if tag.endswith(("bool", "null", "merge"))]
    for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver(_INT, re.compile(r"^[-+]?\d[\d_]*$"), list("-+0123456789"))
    _kind.add_implicit_resolver(
        _FLOAT, re.compile(r"^[-+]?(\d[\d_]*\.?\d*|\.\d+)([eE][-+]?\d+)?$"), list("-+.0123456789")
    )
_Loader.add_constructor(_INT, lambda _, node: int(str(node.value).replace("_", "")))


def _check_limits(depth: int, nodes: int) -> None:
    if depth > MAX_DEPTH:
        raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} deep")
    if nodes > MAX_NODES:
        raise yaml.YAMLError(f"it holds more than {MAX_NODES:,} values")


def _check_expanded(root: yaml.Node) -> None:
    """Aliases can make a short text endless, so walk them before anything is built."""
    pending, nodes = [(root, 1)], 0
    while pending:
        (node, depth), nodes = pending.pop(), nodes + 1
        _check_limits(depth, nodes)
        if isinstance(node, yaml.MappingNode):
            pending += [(child, depth + 1) for pair in node.value for child in pair]
        elif isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]


def parse(text: str | bytes, origin: str) -> Any:
    """Parse YAML text safely. `origin` names it in messages."""
    if len(text) > MAX_BYTES:
        raise UsageError(f"{origin} is larger than {MAX_BYTES >> 20} MiB, the limit for a config.")
    try:
        loader = _Loader(text)
        node = loader.get_single_node()
        if node is None:
            return None
        _check_expanded(node)
        return loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(redact(f"{origin}{line} isn't valid YAML: {error.problem}.")) from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(redact(f"{origin} can't be read: {str(error).splitlines()[0]}.")) from None


def dump(value: Any) -> str:
    """Write a value as YAML that `parse` reads back the same."""
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
