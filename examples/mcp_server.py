"""The MCP server that mcp_tools.py starts by default. It uses the stdio transport."""

from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("demo", instructions="Use the tools. Do not guess.", log_level="CRITICAL")


@server.tool()
def count_words(text: str) -> int:
    """Count the words in a text."""
    return len(text.split())


@server.tool(name="math.divide")
def divide_numbers(dividend: float, divisor: float) -> float:
    """Divide one number by another."""
    if divisor == 0:
        raise ToolError("The divisor must not be 0.")
    return dividend / divisor


@server.tool()
def render_colour(red: int, green: int, blue: int) -> Image:
    """Render a colour as a one-pixel GIF image. `red`, `green` and `blue` are from 0 to 255."""
    gif_header = b"GIF89a\x01\x00\x01\x00\x80\x00\x00"
    pixel_block = b",\x00\x00\x00\x00\x01\x00\x01\x00\x00\x02\x02D\x01\x00;"
    return Image(data=gif_header + bytes([red, green, blue, 0, 0, 0]) + pixel_block, format="gif")


if __name__ == "__main__":
    server.run()
