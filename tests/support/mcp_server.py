"""An MCP server on its standard streams, with a state of its own."""

from mcp.server import MCPServer

server, numbers = MCPServer("sums"), []


@server.tool()
def add(number: int) -> int:
    """Adds to the total."""
    numbers.append(number)
    return sum(numbers)


if __name__ == "__main__":
    server.run()
