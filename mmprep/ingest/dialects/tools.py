"""Tools and calls of them, in the form that chat templates expect: OpenAI's, with parsed JSON."""

from typing import Any

from mmprep.ingest.values import bad_record, brief, json_value, structured

_SCHEMAS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_IDS = ("id", "toolUseId", "call_id")
_BESIDE_ARGUMENTS = ("name", "type", "index", *_IDS, *_ARGUMENTS)


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = structured(value)
    if isinstance(tools, dict) and tools.keys() & {"tools", "functionCallingConfig"}:
        tools = tools.get("tools") or []  # A `toolConfig`: Bedrock's holds them, and Gemini's not.
    if tools in ("", []):
        return None
    tools = list(map(structured, tools)) if isinstance(tools, list) else None
    if tools is None or not all(isinstance(tool, dict) for tool in tools):
        raise bad_record(f"'tools' must be a list of definitions, or its JSON, not {brief(value)}")
    return json_value([plain for tool in tools for plain in _definitions(tool)])  # type: ignore[no-any-return]


def _definitions(tool: dict[str, Any]) -> list[dict[str, Any]]:
    """Those of Gemini, Bedrock and Anthropic are rewritten. Others stay as their authors chose."""
    declared = tool.get("functionDeclarations") or tool.get("function_declarations")
    declared = declared or [tool.get("toolSpec") or (tool.get("input_schema") and tool)]
    if isinstance(declared, list) and all(isinstance(item, dict) for item in declared):
        return [{"type": "function", "function": _function(item)} for item in declared]
    if isinstance(function := tool.get("function"), dict) and "parameters" in function:
        parameters = structured(function["parameters"])
        return [{**tool, "function": {**function, "parameters": parameters}}]
    return [tool]


def _function(declared: dict[str, Any]) -> dict[str, Any]:
    function = {key: declared[key] for key in ("name", "description") if declared.get(key)}
    if schema := next((structured(declared[key]) for key in _SCHEMAS if declared.get(key)), None):
        wrapped = isinstance(schema, dict) and list(schema) == ["json"]
        function["parameters"] = structured(schema["json"]) if wrapped else schema
    return function


def read_calls(value: Any) -> list[dict[str, Any]]:
    """From a call or a list of them, in any provider's form, or from the JSON text of that."""
    calls = _parsed(value)
    return [_call(_parsed(call)) for call in (calls if isinstance(calls, list) else [calls])]


def _parsed(value: Any) -> Any:
    return structured(value.strip() if isinstance(value, str) else value)


def _call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        # OpenAI gives the arguments as JSON text, which a template would quote once more.
        arguments = _parsed(next(filter(None, map(function.get, _ARGUMENTS)), {}))
        elsewhere = any(value and key not in _BESIDE_ARGUMENTS for key, value in function.items())
        if isinstance(arguments, dict) and (arguments or not elsewhere):
            named = {"name": function["name"], "arguments": json_value(arguments)}
            ids = [json_value(call[key]) for key in _IDS if call.get(key) is not None]
            return {**({"id": ids[0]} if ids else {}), "type": "function", "function": named}
    raise bad_record(
        f"cannot read the tool call {brief(call)}; give it a 'name', and 'arguments' as an object "
        "or its JSON"
    )
