"""Each backend's own stored form, to and from the files of a folder.

None of it goes through the backend's code.
"""

import base64
import json
import sqlite3
import subprocess
from contextlib import closing

import bson
import pymongo
import redis

from conformance.servers import conda, postgres

NAMESPACE = "fixture"


def variables(backend, folder, url):
    places = {
        "local": {"data_dir": folder / "data"},
        "turso": {"url": f"file:{folder}/world.db"},
        "mongodb": {"url": url, "database": NAMESPACE},
    }
    places["memory"] = {}
    return {"namespace": NAMESPACE, **places.get(backend, {"url": url})}


def _postgres(program, url, *options):
    subprocess.run(
        [conda.install("postgresql", postgres.VERSION) / program, "-d", url, *options],
        check=True,
        capture_output=True,
    )


def dump(backend, folder, url):
    if backend == "postgres":
        _postgres("pg_dump", url, "--no-owner", "-n", f"*{NAMESPACE}", "-f", folder / "dump.sql")
    elif backend == "mongodb":
        with pymongo.MongoClient(url) as client:
            database, described = client[NAMESPACE], {}
            for name in database.list_collection_names():
                described[name] = {
                    "options": database[name].options(),
                    "indexes": list(database[name].list_indexes()),
                }
                (folder / f"{name}.bson").write_bytes(
                    b"".join(map(bson.encode, database[name].find()))
                )
            (folder / "collections").write_bytes(bson.encode(described))
    elif backend == "redis":
        with redis.Redis.from_url(url) as client:
            keys = {
                key.decode(): base64.b64encode(client.dump(key)).decode()
                for key in client.scan_iter()
            }
        (folder / "keys.json").write_text(json.dumps(keys))
    elif backend == "turso":
        with closing(sqlite3.connect(folder / "world.db")) as connection:
            connection.execute("VACUUM")


def restore(backend, folder, url):
    if backend == "postgres":
        _postgres("psql", url, "-v", "ON_ERROR_STOP=1", "-f", folder / "dump.sql")
    elif backend == "mongodb":
        with pymongo.MongoClient(url) as client:
            database = client[NAMESPACE]
            for name, described in bson.decode((folder / "collections").read_bytes()).items():
                collection = database.create_collection(name, **described["options"])
                database.command("createIndexes", name, indexes=described["indexes"])
                for document in bson.decode_all((folder / f"{name}.bson").read_bytes()):
                    collection.insert_one(document)
    elif backend == "redis":
        with redis.Redis.from_url(url) as client:
            for key, value in json.loads((folder / "keys.json").read_text()).items():
                client.restore(key, 0, base64.b64decode(value))


def clear(backend, url):
    if backend == "mongodb":
        with pymongo.MongoClient(url) as client:
            client.drop_database(NAMESPACE)
