"""The JSON Schema of recipes, for editors."""

import json
from typing import Any

import msgspec

from mmprep.recipe.keys import PER_DATASET, TOP_LEVEL, Keys, KeyTarget
from mmprep.settings import marks

_DEFERRED = {"type": ["string", "null"], "pattern": r"\$\{"}
"""Any key may hold a variable, or null for its default."""


def recipe_schema() -> dict[str, Any]:
    definitions = {key: _value(targets) for key, targets in (PER_DATASET | TOP_LEVEL).items()}
    # At the top level it lists NAME=WEIGHT, as the flag does.
    definitions["loss_weight"] = _value([*PER_DATASET["loss_weight"], *TOP_LEVEL["loss_weight"]])
    definitions["datasets"] = {
        "description": definitions["datasets"]["description"],
        "type": "object",
        "minProperties": 1,
        "additionalProperties": {**_mapping(PER_DATASET), "required": ["files"]},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "mmprep recipe",
        **_mapping(TOP_LEVEL),
        "required": ["output", "datasets"],
        "anyOf": [{"required": ["seq_len"]}, {"required": ["seq-len"]}],
        "definitions": {**definitions, "_deferred": _DEFERRED},
    }


def dump_schema() -> str:
    """With a line for each key, so that a new setting is a small change."""

    def dump(value: Any, indent: str) -> str:
        if (
            not isinstance(value, dict)
            or ("$ref" in value)
            or (indent != "\n" and "anyOf" in value)
        ):
            return json.dumps(value)
        items = (f'{indent} "{key}": {dump(item, indent + " ")}' for key, item in value.items())
        return "{" + ",".join(items) + indent + "}"

    return dump(recipe_schema(), "\n")


def _mapping(keys: Keys) -> dict[str, Any]:
    """Editors offer the keys with underscores, and accept them with dashes too."""
    refs = {key: {"$ref": f"#/definitions/{key}"} for key in keys}
    dashed = {f"^{key.replace('_', '[-_]')}$": ref for key, ref in refs.items() if "_" in key}
    return {
        "type": "object",
        "properties": refs,
        "patternProperties": dashed,
        "additionalProperties": False,
    }


def _value(targets: list[KeyTarget]) -> dict[str, Any]:
    forms, descriptions = [], []
    for target in targets:
        schema = msgspec.json.schema(target.field.type)
        descriptions.append(schema.pop("description"))
        for form in schema.get("anyOf", [schema]):
            forms += [form, form["items"]] if "items" in form else [form]  # A list of one.
    if further := marks(targets[0].field).get("also"):
        forms.append(msgspec.json.schema(further))
    forms = [form for i, form in enumerate(forms) if form not in (*forms[:i], {"type": "null"})]
    deferred = {"$ref": "#/definitions/_deferred"}
    value = {"description": " ".join(dict.fromkeys(descriptions)), "anyOf": [*forms, deferred]}
    default = targets[0].field.default
    return {**value, "default": default} if isinstance(default, str | int | float) else value
