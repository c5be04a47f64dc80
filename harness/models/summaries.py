"""The agent's settings, as they apply to a compaction's request for a plain-text summary."""

from collections.abc import Mapping

from harness.models.transcript import Json

_DROPPED = {
    # They would replace the request's instructions, or add a conversation to it.
    *("system", "instructions", "prompt", "conversation", "previous_response_id"),
    # They offer tools.
    *(
        "tools",
        "functions",
        "function_call",
        "mcp_servers",
        "container",
        "web_search_options",
        "max_tool_calls",
    ),
    # They force a form on the reply, or end it early. The second line is of compatible servers.
    *(
        "response_format",
        "output_format",
        "modalities",
        "audio",
        "prediction",
        "stop",
        "stop_sequences",
    ),
    *(
        "structured_outputs",
        "guided_json",
        "guided_regex",
        "guided_choice",
        "guided_grammar",
        "grammar",
        "json_schema",
    ),
}
_HOLD_A_FORMAT = ("output_config", "text")


def for_summary(settings: Json) -> Json:
    kept = {name: value for name, value in settings.items() if name not in _DROPPED}
    for name in _HOLD_A_FORMAT:
        if isinstance(kept.get(name), Mapping):
            kept[name] = {
                key: value for key, value in kept[name].items() if key != "format"
            } or None
    # No later request starts as this one does, so what it wrote to the cache would never be read.
    return kept | {"cache_control": None}
