"""The kinds of job. Each is imported only if it is used, since every new worker pays for that."""

import pkgutil

LIGHT = {
    "codemode": "codemode:Codemode",
    "graph": "graph:Graph",
    "interrupt": "interrupts:Interrupts",
    "saver": "saver:Saver",
    "transaction": "transactions:TransactionalSteps",
    "joined-start": "joined_starts:JoinedStart",
    "workspace": "workspace:Workspace",
    "conflict": "conflicts:Conflict",
    "sandbox": "sandbox:Sandbox",
    "webhook": "webhooks:Webhooks",
    "sync-start": "sync_client:SyncStart",
    "sync-send": "sync_client:SyncSend",
    "ai-sdk": "protocols:AiSdk",
    "ag-ui": "protocols:AgUi",
    "mcp": "protocols:Mcp",
}
HEAVY = {
    "mcp-tool": "mcp_tools:McpTools",
    "pydantic-ai": "pydantic_ai:PydanticAI",
    "openai-agents": "openai_agents:OpenAIAgents",
    "pi": "pi:Pi",
    "telemetry": "telemetry:Traced",
    "cli-start": "commands:Start",
    "cli-send": "commands:Send",
}
"""These import a large framework or start a program, which takes a second or so each time."""
KINDS = LIGHT | HEAVY
ON_REQUEST = {"hang": "hang:Hang"}
"""These stall whole workers, so they run only when they are named."""
ALL = KINDS | ON_REQUEST


def load(names, backend=None):
    """Return the kinds by their names. With a backend, return only those that it can do."""
    kinds = {name: pkgutil.resolve_name(f"{__name__}.{ALL[name]}")() for name in names}
    if backend is None:
        return kinds
    return {name: kind for name, kind in kinds.items() if kind.runs_on(backend)}
