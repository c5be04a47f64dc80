"""Refusing a database whose settings can lose acknowledged writes, unless the user accepts that."""

import logging
from collections.abc import Sequence

from backends.settings import switch
from world import Invalid

logger = logging.getLogger("durable_world")

ALLOW_DATA_LOSS = "WORKFLOW_ALLOW_DATA_LOSS"


def allows_data_loss(given: bool | None) -> bool:
    """Return whether the argument, or else WORKFLOW_ALLOW_DATA_LOSS, accepts lost writes."""
    return switch("allow_data_loss", given, ALLOW_DATA_LOSS)


def require_durable(risks: Sequence[str], location: str, *, allow_data_loss: bool) -> None:
    """Raise `Invalid` if there are risks that the user has not accepted, and log accepted ones."""
    if risks and not allow_data_loss:
        raise Invalid(
            f"The database can lose acknowledged writes ({location}). {' '.join(risks)} "
            f"To accept the risk instead, set {ALLOW_DATA_LOSS}=1 or pass allow_data_loss=True."
        )
    for risk in risks:
        logger.warning("%s (%s)", risk, location)
