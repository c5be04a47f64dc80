"""Stories that each put a few features under the same faults as the core story."""

from tests.simulation.stories.composition import Composition
from tests.simulation.stories.damage import Damage
from tests.simulation.stories.deploy import Deploy
from tests.simulation.stories.retention import Retention
from tests.simulation.stories.shared_logs import SharedLogWriters
from tests.simulation.stories.values import Values
from tests.simulation.stories.webhooks import Webhooks

STORIES = {
    "composition": Composition,
    "webhooks": Webhooks,
    "values": Values,
    "shared-logs": SharedLogWriters,
    "damage": Damage,
    "retention": Retention,
    "deploy": Deploy,
}
