"""The checkpointer of a graph in a session, which writes into that session's own log.

So a checkpoint is never stored ahead of the calls that led to it, and a fork inherits both.
"""

import asyncio
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig
from langgraph.checkpoint.base import (
    WRITES_IDX_MAP,
    BaseCheckpointSaver,
    ChannelVersions,
    Checkpoint,
    CheckpointMetadata,
    CheckpointTuple,
)
from langgraph.checkpoint.serde.types import ERROR, INTERRUPT, RESUME

from harness.adapters.langgraph.checkpoints import config_of
from harness.adapters.langgraph.sessions.bridge import ENCLOSING_TOOL, Bridge, Keeping, wait_for
from harness.adapters.langgraph.sessions.memory import CHECKPOINT, ROOT, WRITES, Blob, Memory
from harness.adapters.langgraph.values import Assembler, Serialized, Span, Value

NEEDS_HISTORY = (
    "A session keeps only the graph's latest checkpoint, so the graph cannot have a DeltaChannel "
    "or a TranscriptChannel. Use an ordinary reducer: a session stores only what changed."
)


class SessionCheckpointer(BaseCheckpointSaver[int]):
    """Has the latest checkpoint of each namespace. A write returns once the log stores it."""

    def __init__(self, bridge: Bridge, memory: Memory) -> None:
        super().__init__(serde=bridge.serde)
        self._bridge = bridge
        self._memory = memory

    def value(self, channel: str) -> Any:
        """Return what a channel of the outermost graph holds without pending writes, or None."""
        saved = self._memory.saved.get(ROOT)
        if saved is None or channel not in saved.values:
            return None
        return self._load(saved.values[channel])

    async def aget_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        return self._latest(config)

    def get_tuple(self, config: RunnableConfig) -> CheckpointTuple | None:
        self._bridge.check_may_block("a subgraph")
        return self._latest(config)

    async def aput(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        await asyncio.wrap_future(self._put(config, checkpoint, metadata, new_versions))
        return _config_of(config, checkpoint["id"])

    def put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> RunnableConfig:
        wait_for(self._put(config, checkpoint, metadata, new_versions))
        return _config_of(config, checkpoint["id"])

    async def aput_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        await asyncio.wrap_future(self._put_writes(config, writes, task_id))

    def put_writes(
        self,
        config: RunnableConfig,
        writes: Sequence[tuple[str, Any]],
        task_id: str,
        task_path: str = "",
    ) -> None:
        wait_for(self._put_writes(config, writes, task_id))

    def _latest(self, config: RunnableConfig) -> CheckpointTuple | None:
        saved = self._memory.saved.get(_namespace(config))
        if saved is None:
            return None
        if ":" in _namespace(config) and saved.owner != ENCLOSING_TOOL.get():
            self._bridge.refuse(
                "A node ran again, and started its subgraphs in another order, so one would have "
                "got another's state. Give each subgraph or tool call a node of its own."
            )
        checkpoint, metadata = self._load(saved.header)
        values = {channel: self._load(blob) for channel, blob in saved.values.items()}
        # The driver may add to the writes while a thread of the graph is here.
        writes = [
            (write.task_id, write.channel, self._load(write.value))
            for write in list(saved.writes.values())
        ]
        checkpoint["channel_values"] = values
        return CheckpointTuple(_config_of(config, saved.id), checkpoint, metadata, None, writes)

    def _load(self, blob: Blob) -> Any:
        return self.serde.loads_typed((blob.format, blob.data))

    def _put(
        self,
        config: RunnableConfig,
        checkpoint: Checkpoint,
        metadata: CheckpointMetadata,
        new_versions: ChannelVersions,
    ) -> Future[None]:
        if metadata.get("counters_since_delta_snapshot"):
            self._bridge.refuse(NEEDS_HISTORY)
        # Values are serialized at once, since the next node may change them in place.
        values = {
            channel: self.serde.dumps_typed(value)
            for channel, value in checkpoint["channel_values"].items()
        }
        header = self.serde.dumps_typed([{**checkpoint, "channel_values": {}}, metadata])
        facts: dict[str, object] = {
            "id": checkpoint["id"],
            "header": list(header),
            "owner": ENCLOSING_TOOL.get(),
            "updated": list(new_versions),
        }
        keeping = Keeping(CHECKPOINT, partial(self._checkpoint, _namespace(config), facts, values))
        return self._bridge.post(keeping, keeping.stored)

    def _put_writes(
        self, config: RunnableConfig, writes: Sequence[tuple[str, Any]], task_id: str
    ) -> Future[None]:
        serialized = [(channel, self.serde.dumps_typed(value)) for channel, value in writes]
        raised = [each.id for channel, value in writes if channel == INTERRUPT for each in value]
        keeping = Keeping(WRITES, partial(self._writes, config, task_id, serialized, raised))
        return self._bridge.post(keeping, keeping.stored)

    def _checkpoint(
        self, namespace: str, facts: dict[str, object], values: Mapping[str, Serialized]
    ) -> object:
        last = self._memory.saved.get(namespace)
        stored: dict[str, object] = {}
        for channel, value in values.items():
            if last is not None and last.values.get(channel) == Blob(*value):
                stored[channel] = None
            else:
                stored[channel] = self._difference(namespace, value)
        return {"namespace": namespace, **facts, "values": stored}

    def _writes(
        self,
        config: RunnableConfig,
        task_id: str,
        writes: Sequence[tuple[str, Serialized]],
        interrupts: list[str],
    ) -> object:
        namespace = _namespace(config)
        saved = self._memory.saved.get(namespace)
        if saved is None or saved.id != config["configurable"]["checkpoint_id"]:
            # Only the latest checkpoint is ever loaded.
            return None
        stored = [
            [WRITES_IDX_MAP.get(channel, position), channel, self._difference(namespace, value)]
            for position, (channel, value) in enumerate(writes)
        ]
        channels = {channel for channel, _ in writes} - {RESUME}
        is_finished = bool(channels) and channels.isdisjoint({ERROR, INTERRUPT})
        return {
            "namespace": namespace,
            "task_id": task_id,
            "writes": stored,
            "is_finished": is_finished,
            "interrupts": interrupts,
        }

    def _difference(self, namespace: str, value: Serialized) -> list[object]:
        """Return a value as pieces. It can refer to the channels of its graph and of the root."""
        sources = {
            Value(blob.format, [blob.data]): [name, channel]
            for name in dict.fromkeys([namespace, ROOT])
            if name in self._memory.saved
            for channel, blob in self._memory.saved[name].values.items()
        }
        pieces: list[object] = []
        for piece in Assembler().difference(value, sources).pieces:
            if isinstance(piece, Span):
                pieces.append([*sources[piece.source], piece.start, piece.size])
            else:
                pieces.append(piece)
        return [value[0], pieces]


def _namespace(config: RunnableConfig) -> str:
    namespace: str = config["configurable"].get("checkpoint_ns", ROOT)
    return namespace


def _config_of(config: RunnableConfig, checkpoint_id: str) -> RunnableConfig:
    return config_of(config["configurable"]["thread_id"], _namespace(config), checkpoint_id)
