"""The MCP server that each worker starts as a command."""

from mcp.server import MCPServer

from tests.torture.features.effects import charge, confirm

if __name__ == "__main__":
    server = MCPServer("shop", log_level="CRITICAL")
    server.tool()(charge)
    server.tool()(confirm)
    try:
        server.run()
    except* BrokenPipeError:
        pass  # Its worker was killed.
