"""The `Model` protocol and the schema of a conversation.

The providers are modules here, imported on first use.
"""

from harness.models.messages import Image, Message, Opaque, Part, Text, ToolCall, ToolResult, Usage
from harness.models.protocol import Model, ModelError, ModelRequest, ModelResponse, ToolSpec

__all__ = [
    "Image",
    "Message",
    "Model",
    "ModelError",
    "ModelRequest",
    "ModelResponse",
    "Opaque",
    "Part",
    "Text",
    "ToolCall",
    "ToolResult",
    "ToolSpec",
    "Usage",
]
