"""Which partition of a spread namespace holds a run, and which slot holds a partition.

All of this is stored format: changing any of it would hide the runs that exist.
"""

import binascii
import hashlib
import itertools
import secrets

DEFAULT_PARTITIONS = 16
MOST_PARTITIONS = 256
"""The first byte of a uid is its partition."""
SLOTS = 16384


def names_key(tag: str) -> bytes:
    """Return the key that scripts declare. The braces put all keys with this tag in one slot."""
    return f"durable_world:{{{tag}}}:names".encode()


def channel_of(key: bytes) -> str:
    """Return the channel on which the scripts that declare this key publish hints."""
    return key.decode().removesuffix("names") + "hints"


class Partitions:
    """The keys of a namespace's partitions. A run's id decides its partition, and its uid shows it.

    The slots are cut into equal ranges, and each range has one partition near its middle. So shards
    with equal ranges get nearly equal shares, which tags that hash at random would not give them.
    """

    def __init__(self, namespace: str, count: int) -> None:
        tags: dict[int, str] = {}
        for number in itertools.count():
            tag = f"{namespace}.{number}"
            slot = binascii.crc_hqx(tag.encode(), 0) % SLOTS
            partition, offset = divmod(slot * count, SLOTS)
            if abs(offset - SLOTS // 2) <= SLOTS // 16:
                tags.setdefault(partition, tag)
            if len(tags) == count:
                break
        self.home = names_key(namespace)
        """The key of the namespace's own record."""
        self.keys = [names_key(tags[partition]) for partition in range(count)]

    def of_uid(self, uid: str) -> bytes:
        return self.keys[int(uid[:2], 16) % len(self.keys)]

    def of_id(self, id: str) -> bytes:
        return self.keys[self._number_of(id)]

    def new_uid(self, id: str) -> str:
        return f"{self._number_of(id):02x}{secrets.token_hex(15)}"

    def _number_of(self, id: str) -> int:
        digest = hashlib.blake2b(id.encode(), digest_size=4).digest()
        return int.from_bytes(digest) % len(self.keys)
