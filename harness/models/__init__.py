"""The `Model` protocol, and the classes that describe a conversation with a model.

Each built-in provider is a module of this package, and is imported when it is first used.
"""

from harness.models.messages import Image, Message, Opaque, Part, Text, ToolCall, ToolResult, Usage
from harness.models.pool import ModelPool
from harness.models.protocol import Model, ModelError, ModelRequest, ModelResponse, ToolSpec

__all__ = [
    "Image",
    "Message",
    "Model",
    "ModelError",
    "ModelPool",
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
