"""YAML of bounded depth and size, for recipes and dataset cards.

An alias costs a few bytes, and may stand for a value that holds itself, or for a billion others.
"""

from typing import Any

import yaml

MAX_DEPTH = 50
MAX_REPEATED = 1 << 20
"""The characters and values that all aliases together may stand for."""


class BoundedLoader(yaml.SafeLoader):
    def __init__(self, stream: bytes | str) -> None:
        super().__init__(stream)
        self._depth = self._repeated = 0
        self._extents: dict[yaml.Node, tuple[int, int]] = {}
        """The size and the depth of each finished node, with its aliases written out."""

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        where = f"on line {event.start_mark.line + 1}"
        too_deep = f"the value {where} is nested over {MAX_DEPTH} levels deep; flatten it"
        if self._depth > MAX_DEPTH:
            raise yaml.YAMLError(too_deep)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        assert node
        if not isinstance(event, yaml.AliasEvent):
            self._extents[node] = self._extent(node)
            return node
        if node not in self._extents:
            raise yaml.YAMLError(
                f"the alias *{event.anchor} {where} lies within its own anchor; remove it"
            )
        size, depth = self._extents[node]
        self._repeated += size
        if self._depth + depth > MAX_DEPTH:
            raise yaml.YAMLError(too_deep)
        if self._repeated > MAX_REPEATED:
            raise yaml.YAMLError(
                f"with *{event.anchor} {where}, aliases stand for over {MAX_REPEATED:,} "
                "characters; use fewer aliases within anchors"
            )
        return node

    def _extent(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return 1 + len(node.value), 0
        is_mapping = isinstance(node, yaml.MappingNode)
        inner = [item for pair in node.value for item in pair] if is_mapping else node.value
        extents = [self._extents[item] for item in inner]
        return 1 + sum(size for size, _ in extents), 1 + max((d for _, d in extents), default=0)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        """PyYAML lets all sorts of errors out for `2024-13-01` or `!!bool maybe`."""
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError):
            raise yaml.YAMLError(
                f"the value on line {node.start_mark.line + 1} is no valid "
                f"{node.tag.rpartition(':')[2]}; put it in quotes if it is text"
            ) from None
