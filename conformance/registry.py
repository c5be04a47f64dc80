"""What a check is, and how one is registered and run."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any

from conformance.context import Context, open_context
from conformance.expect import Violation

Body = Callable[[Context], Awaitable[None]]


@dataclass(frozen=True, slots=True)
class Check:
    name: str
    """`module.function`, such as `events.seqs_have_no_gaps`."""
    rule: str
    body: Body

    async def run(
        self, target: str | None, settings: Mapping[str, Any], *, timeout: float = 120
    ) -> None:
        """Run in a throwaway namespace, and raise `Violation` if the World breaks the rule.

        A World that cannot be opened at all raises its own error, as that says nothing about the
        rule.
        """
        async with open_context(target, settings) as context:
            deadline = asyncio.timeout(timeout)
            try:
                async with deadline:
                    await self.body(context)
            except Exception as error:
                if isinstance(error, Violation):
                    finding = str(error)
                elif deadline.expired():
                    finding = (
                        f"Expected the check to finish within {timeout:g} s, and it still ran."
                    )
                else:
                    finding = f"Expected no error, got {type(error).__name__}: {error}"
                raise Violation(f"{self.name}\nRule: {self.rule}\n{finding}") from error


REGISTERED: dict[str, Check] = {}


def check(body: Body) -> Body:
    """Register a check. Its docstring is the rule, and is shown when it fails."""
    name = f"{body.__module__.rpartition('.')[2]}.{body.__name__}"
    if name in REGISTERED:
        raise ValueError(f"Two checks are named {name}; rename one.")
    REGISTERED[name] = Check(name, " ".join((inspect.getdoc(body) or name).split()), body)
    return body
