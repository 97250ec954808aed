"""A field's type in words, from its JSON Schema."""

from typing import Any

_NOUNS = {"integer": "whole number", "number": "number", "string": "word"}
_OTHERS = {"boolean": "true or false", "null": "null", "string": "text", "object": "keys"}
_BOUNDS = {"exclusiveMinimum": "above", "minimum": "at least", "maximum": "at most"}


def describe(schema: dict[str, Any], plural: bool = False) -> str:
    """Return a phrase such as `a whole number that is at least 1, or null`."""
    if "anyOf" in schema:
        return ", or ".join(describe(option, plural) for option in schema["anyOf"])
    if "const" in schema:
        return str(schema["const"])
    if "enum" in schema:
        return ("" if plural else "one of ") + ", ".join(map(str, schema["enum"]))
    if schema["type"] == "array":
        whole = "a pair" if schema.get("maxItems") == 2 else "a list"
        return f"{whole} of {describe(schema['items'], plural=True)}"
    if schema["type"] in _OTHERS and not plural:
        return _OTHERS[schema["type"]]
    noun = _NOUNS[schema["type"]]
    bounds = " and ".join(f"{word} {schema[key]}" for key, word in _BOUNDS.items() if key in schema)
    if plural:
        return f"{noun}s" + (bounds and f" that are {bounds}")
    return f"a {noun}" + (bounds and f" that is {bounds}")


def advice_for(schema: dict[str, Any]) -> str:
    return f"{'Use' if 'enum' in schema else 'Give'} {describe(schema)}."
