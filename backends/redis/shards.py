"""Sending calls to the nodes of a cluster that hold their keys, and listening to those nodes.

The World learns who holds a key as any client does: it asks a node, and follows the redirection.
"""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from redis import exceptions

from backends.listener import cancel_and_wait
from backends.redis import durability, scripts
from backends.redis.client import REDIRECTIONS, Client, Command, Options, RedisListener
from backends.redis.errors import disagreement, translate
from backends.redis.partitions import channel_of
from backends.redis.scripts import Call
from world import Hints, Invalid, Unavailable, WorldError

SEARCH_SECONDS = 0.25
"""How long after its start callers wait for a search that follows a failure."""

_NOT_SERVING = (exceptions.ClusterDownError, exceptions.ReadOnlyError)


@dataclass(eq=False, slots=True)
class Node:
    """One server of the cluster."""

    host: str
    client: Client
    check: asyncio.Task[WorldError | None] | None = None
    """The check of its settings, which starts when it is first found to hold a key."""


@dataclass(slots=True)
class _Search:
    """A search for the holder of a key. `patience` is when callers stop waiting, if ever."""

    task: asyncio.Task[WorldError | None]
    patience: float | None


class Shards:
    """The nodes that hold some keys. A node that is down fails only the calls that go to it.

    After a node fails, no call is sent to it until a search has found it answering again, or has
    found its successor. So a node that hangs costs each caller one wait, and not one for each call.
    """

    def __init__(self, options: Options, hints: Hints) -> None:
        self._options = options
        self._hints = hints
        self._sender = secrets.token_hex(6)
        self._nodes: dict[tuple[str, int], Node] = {}
        """In the order in which to ask them. One that fails goes to the end."""
        arguments = options.address.arguments
        host = arguments.get("host", "localhost")
        self._nodes[host, arguments.get("port", 0)] = Node(host, Client(options, is_shard=True))
        self._holders: dict[bytes, Node] = {}
        """The node that was last known to hold each key."""
        self._doubts: dict[bytes, WorldError | None] = {}
        """The keys whose holders must be searched for, each with its failure if it had one."""
        self._searches: dict[bytes, _Search] = {}
        self._listeners: dict[Node, RedisListener] = {}
        self._holders_changed = asyncio.Event()
        self._listening: asyncio.Task[None] | None = None
        self._is_closed = False

    async def open(self, keys: Sequence[bytes]) -> None:
        """Find and check the holders of these keys. One that is down is checked when it is back."""
        self._doubts = dict.fromkeys(keys)
        for failure in await asyncio.gather(*map(self._find_holder, keys)):
            if isinstance(failure, Invalid):
                raise failure

    async def listen(self) -> None:
        await self._update_listeners()
        self._listening = asyncio.create_task(self._follow_holders(), name="durable-world shards")
        for listener in list(self._listeners.values()):
            await listener.first_attempt()

    async def close(self) -> None:
        self._is_closed = True
        searches = [search.task for search in self._searches.values()]
        checks = [node.check for node in self._nodes.values()]
        try:
            await cancel_and_wait([self._listening, *searches, *checks])
            for listener in self._listeners.values():
                await listener.close()
        finally:
            for node in self._nodes.values():
                await node.client.close()

    def holder_of(self, key: bytes) -> Node | None:
        return self._holders.get(key)

    async def warnings(self) -> Sequence[str]:
        """Return the risks of every holder, each once."""
        for failure in await asyncio.gather(*map(self._find_holder, list(self._doubts))):
            scripts.checked(failure)
        risks: list[str] = []
        for node in dict.fromkeys(self._holders.values()):
            risks += durability.risks(await durability.read_settings(node.client))
        return list(dict.fromkeys(risks))

    # Calls

    async def call(self, key: bytes, call: Call) -> Any:
        """Return the reply to a call of a script that declares this key, or raise its error."""
        [outcome] = await self.call_all([(key, call)])
        return scripts.checked(outcome)

    async def call_all(self, calls: Sequence[tuple[bytes, Call]]) -> list[Any]:
        """Return the reply or the `WorldError` of each call.

        Each node gets its calls in one round trip, and all nodes get theirs at the same time.
        """
        unanswered = {
            place: Command(call.words(key, self._sender), call.script.source, call.script.writes)
            for place, (key, call) in enumerate(calls)
        }
        outcomes: dict[int, Any] = {}
        for _ in range(REDIRECTIONS):
            outcomes |= await self._attempt(unanswered)
            if len(outcomes) == len(calls):
                break
            unanswered = {
                place: command for place, command in unanswered.items() if place not in outcomes
            }
        else:
            outcomes = dict.fromkeys(unanswered, disagreement(self._options.location)) | outcomes
        return [outcomes[place] for place in range(len(calls))]

    async def _attempt(self, commands: dict[int, Command]) -> dict[int, Any]:
        """Return the outcome of each command but those that were redirected, and so did not run."""
        failures = {}
        doubted = [command.key for command in commands.values() if command.key in self._doubts]
        if doubted:
            found = await asyncio.gather(*map(self._find_holder, doubted))
            failures = dict(zip(doubted, found, strict=True))
        outcomes: dict[int, Any] = {}
        by_node: dict[Node, dict[int, Command]] = defaultdict(dict)
        for place, command in commands.items():
            failure = failures.get(command.key)
            if failure is None:
                by_node[self._holders[command.key]][place] = command
            else:
                # A caller would take `Invalid` for a fault of its request, and give the run up.
                outcomes[place] = Unavailable(str(failure))
        if len(by_node) == 1:
            return outcomes | await self._send(*by_node.popitem())
        for some in await asyncio.gather(*map(self._send, by_node, by_node.values())):
            outcomes |= some
        return outcomes

    async def _send(self, node: Node, commands: dict[int, Command]) -> dict[int, Any]:
        location = self._options.location
        try:
            replies = await node.client.execute_all(list(commands.values()))
        except WorldError as failure:
            self._doubt(node, failure)
            return dict.fromkeys(commands, failure)
        outcomes = {}
        for (place, command), reply in zip(commands.items(), replies, strict=True):
            if isinstance(reply, exceptions.MovedError):
                self._doubts[command.key] = None
            elif isinstance(reply, exceptions.ResponseError):
                outcomes[place] = translate(reply, location)
                if isinstance(reply, _NOT_SERVING):
                    self._doubt(node, outcomes[place])
            else:
                outcomes[place] = scripts.outcome_of(reply, location)
        return outcomes

    # Finding the holders

    def _doubt(self, node: Node, failure: WorldError) -> None:
        self._ask_last(node)
        for key, holder in self._holders.items():
            if holder is node:
                self._doubts[key] = failure

    def _ask_last(self, node: Node) -> None:
        self._nodes = dict(sorted(self._nodes.items(), key=lambda item: item[1] is node))

    async def _find_holder(self, key: bytes) -> WorldError | None:
        """Wait for a search, which callers share. Return its failure, or None if it succeeded."""
        if key not in self._doubts:
            return None
        failure = self._doubts[key]
        now = asyncio.get_running_loop().time()
        search = self._searches.get(key)
        if not self._is_closed and (search is None or search.task.done()):
            task = asyncio.create_task(self._search(key), name="durable-world shard search")
            search = self._searches[key] = _Search(task, None)
            if failure is not None:
                search.patience = now + SEARCH_SECONDS
        if search is not None:
            timeout = None
            if search.patience is not None:
                timeout = max(search.patience - now, 0)
            await asyncio.wait([search.task], timeout=timeout)
        if self._is_closed or search is None:
            return Unavailable("The World was closed before the request was sent.")
        if search.task.done():
            return search.task.result()
        return failure or disagreement(self._options.location)

    async def _search(self, key: bytes) -> WorldError | None:
        try:
            holder = await self._ask_around(key)
            await self._check(holder, key)
        except WorldError as failure:
            self._doubts[key] = failure
            return failure
        self._doubts.pop(key, None)
        if self._holders.get(key) is not holder:
            self._holders[key] = holder
            self._holders_changed.set()
        return None

    async def _ask_around(self, key: bytes) -> Node:
        """Return the node that answers for a key. Start from the first node that answers at all."""
        *others, last = self._nodes.values()
        for node in others:
            try:
                holder = await self._ask(node, key)
                break
            except Unavailable:
                continue
        else:
            node = last
            holder = await self._ask(node, key)
        for _ in range(REDIRECTIONS):
            if holder is node:
                return holder
            node, holder = holder, await self._ask(holder, key)
        raise disagreement(self._options.location)

    async def _ask(self, node: Node, key: bytes) -> Node:
        """Return the node that holds the key in this node's view."""
        try:
            [reply] = await node.client.execute_all([Command([b"EXISTS", key])])
            if isinstance(reply, exceptions.MovedError):
                # An empty host means that of the node that was asked.
                return self._node_at(reply.host or node.host, reply.port)
            if isinstance(reply, exceptions.ResponseError):
                raise translate(reply, self._options.location)
        except WorldError:
            self._ask_last(node)
            raise
        return node

    def _node_at(self, host: str, port: int) -> Node:
        if (host, port) not in self._nodes:
            arguments = {**self._options.address.arguments, "host": host, "port": port}
            if arguments.pop("path", None):
                # The URL names a Unix socket, and the other nodes are reached over TCP.
                del arguments["connection_class"]
            address = replace(self._options.address, arguments=arguments)
            client = Client(replace(self._options, address=address), is_shard=True)
            self._nodes[host, port] = Node(host, client)
        return self._nodes[host, port]

    async def _check(self, node: Node, key: bytes) -> None:
        """Raise unless the node keeps its writes and grants the rights. It must pass only once."""
        if node.check is None:
            node.check = asyncio.create_task(self._failure_of_check(node, key))
        check = node.check
        failure = await asyncio.shield(check)
        if failure is not None:
            if node.check is check:
                node.check = None
            raise failure

    async def _failure_of_check(self, node: Node, key: bytes) -> WorldError | None:
        try:
            await durability.check_server(node.client, self._options)
            call = Call(scripts.CHECK_RIGHTS, {})
            command = Command(call.words(key, self._sender), call.script.source)
            [reply] = await node.client.execute_all([command])
        except WorldError as failure:
            return failure
        if isinstance(reply, exceptions.ResponseError):
            return translate(reply, self._options.location)
        refusal: WorldError | None = scripts.outcome_of(reply, self._options.location)
        return refusal

    # Hints

    async def _follow_holders(self) -> None:
        while True:
            await self._holders_changed.wait()
            await self._update_listeners()

    async def _update_listeners(self) -> None:
        """Give each holder one listener, for the channels of the keys that it holds now."""
        self._holders_changed.clear()
        channels: dict[Node, set[str]] = defaultdict(set)
        for key, node in self._holders.items():
            channels[node].add(channel_of(key))
        for node, listener in list(self._listeners.items()):
            if listener.channels != channels.get(node):
                await listener.close()
                del self._listeners[node]
        for node in channels.keys() - self._listeners.keys():
            listener = RedisListener(node.client, "SSUBSCRIBE", channels[node], self._hints)
            listener.sender = self._sender
            listener.start()
            self._listeners[node] = listener
