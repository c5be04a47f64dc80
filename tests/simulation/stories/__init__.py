"""Stories that each put a few features under the same faults as the core story."""

from tests.simulation.stories.changed_limits import ChangedLimits
from tests.simulation.stories.composition import Composition
from tests.simulation.stories.damage import Damage
from tests.simulation.stories.damaged_ledger import DamagedLedger
from tests.simulation.stories.damaged_streams import DamagedStreams
from tests.simulation.stories.deploy import Deploy
from tests.simulation.stories.documents import Documents
from tests.simulation.stories.encryption import Encryption
from tests.simulation.stories.moving import Moving
from tests.simulation.stories.related_retention import RelatedRetention
from tests.simulation.stories.retention import Retention
from tests.simulation.stories.schedules import Schedules
from tests.simulation.stories.shared_logs import SharedLogWriters
from tests.simulation.stories.skew import Skew
from tests.simulation.stories.telemetry import Observed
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
    "damaged-streams": DamagedStreams,
    "damaged-ledger": DamagedLedger,
    "related-retention": RelatedRetention,
    "changed-limits": ChangedLimits,
    "skew": Skew,
    "documents": Documents,
    "encryption": Encryption,
    "telemetry": Observed,
    "schedules": Schedules,
    "moving": Moving,
}
