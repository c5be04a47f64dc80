"""Reading the server's settings, and judging whether they can lose acknowledged writes."""

from collections.abc import Mapping

from backends.durability import require_durable
from backends.redis.client import Client, Options
from world import Invalid

ALLOW_EVICTION = "WORKFLOW_REDIS_ALLOW_EVICTION"
OLDEST_SERVER = 7

Settings = Mapping[str, str]


async def read_settings(client: Client) -> Settings:
    """Return the settings that the server shows, by their configuration names, and `version`.

    Hosted servers often disable CONFIG, and some disable INFO too, so any of them may be missing.
    """
    text = (await client.execute_if_allowed(b"INFO") or b"").decode(errors="replace")
    info = dict(line.split(":", 1) for line in text.splitlines() if ":" in line)
    shown = {
        "version": info.get("redis_version"),
        "cluster-enabled": {"0": "no", "1": "yes"}.get(info.get("cluster_enabled", "")),
        "maxmemory-policy": info.get("maxmemory_policy"),
        "appendonly": {"0": "no", "1": "yes"}.get(info.get("aof_enabled", "")),
    }
    names = (b"maxmemory-policy", b"appendonly", b"appendfsync", b"no-appendfsync-on-rewrite")
    reply = await client.execute_if_allowed(b"CONFIG", b"GET", *names)
    words = [word.decode() for word in reply or ()]
    settings = {name: value for name, value in shown.items() if value}
    settings.update(zip(words[::2], words[1::2], strict=True))
    return settings


async def check_server(client: Client, options: Options) -> Settings:
    """Return the server's settings, or raise `Invalid` if the options do not accept them."""
    settings = await read_settings(client)
    check(
        settings,
        options.location,
        allow_eviction=options.allow_eviction,
        allow_data_loss=options.allow_data_loss,
    )
    return settings


def check(
    settings: Settings,
    location: str,
    *,
    allow_eviction: bool,
    allow_data_loss: bool = False,
) -> None:
    """Refuse a server that is too old, or that can lose writes in a way that was not accepted."""
    major = settings.get("version", "").partition(".")[0]
    if major.isdigit() and int(major) < OLDEST_SERVER:
        raise Invalid(
            f"The server is Redis {major} ({location}). Upgrade it to {OLDEST_SERVER} or later."
        )
    policy = settings.get("maxmemory-policy", "noeviction")
    if policy != "noeviction" and not (allow_eviction or allow_data_loss):
        raise Invalid(
            f"Redis evicts keys when it is full ({location}): its maxmemory-policy is {policy}. "
            f"Set it to noeviction, or accept that with allow_eviction=True or {ALLOW_EVICTION}=1."
        )
    if allow_eviction:
        require_durable(_sync_risks(settings), location, allow_data_loss=allow_data_loss)
    else:
        require_durable(risks(settings), location, allow_data_loss=allow_data_loss)


def risks(settings: Settings) -> list[str]:
    """Return a sentence, with the remedy, for each way in which the server can lose writes."""
    return _eviction_risks(settings) + _sync_risks(settings)


def _eviction_risks(settings: Settings) -> list[str]:
    found = []
    policy = settings.get("maxmemory-policy")
    if policy is None:
        found.append(
            "Redis does not show whether it evicts keys: make sure that its maxmemory-policy is "
            "noeviction."
        )
    # The volatile policies evict only keys that expire, and ours never do.
    elif policy != "noeviction" and not policy.startswith("volatile-"):
        found.append(
            f"Redis has maxmemory-policy {policy}, so it loses runs when it is full: set it to "
            "noeviction."
        )
    return found


def _sync_risks(settings: Settings) -> list[str]:
    found = []
    if settings.get("appendonly") == "no":
        found.append(
            "Redis has no append-only file, so a crash loses every write since its last snapshot: "
            "set appendonly yes and appendfsync always."
        )
    elif "appendfsync" not in settings:
        found.append(
            "Redis does not show whether it syncs each write, so a crash may lose acknowledged "
            "ones: make sure that it has appendonly yes and appendfsync always."
        )
    elif settings["appendfsync"] != "always":
        found.append(
            f"Redis has appendfsync {settings['appendfsync']}, so a crash can lose the last "
            "acknowledged writes: set appendfsync always."
        )
    elif settings.get("no-appendfsync-on-rewrite") == "yes":
        found.append(
            "Redis does not sync while it rewrites its files, so a power loss then can lose "
            "acknowledged writes: set no-appendfsync-on-rewrite no."
        )
    return found
