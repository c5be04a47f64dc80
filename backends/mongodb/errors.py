"""Translating the driver's errors into the contract's.

A message quotes only the server's own words, because the driver's may hold the URL and password.
"""

import re

from bson.errors import InvalidBSON
from pymongo import errors
from pymongo.topology_description import TopologyDescription

from backends.network import is_tls_refusal
from world import Corrupt, Invalid, Unavailable, WorldError

DUPLICATE_KEY = 11000
NAMESPACE_EXISTS = 48
NAMESPACE_NOT_FOUND = 26
UNAUTHORIZED = 13
BAD_VALUE = 2

_AUTHENTICATION_FAILED = 18
_COMMAND_NOT_SUPPORTED = 115
_LOGIN = (_AUTHENTICATION_FAILED, 334)  # The second is MechanismUnavailable.
# Atlas's shared tiers give all their own errors one code, so each kind is known by its words. The
# rest, such as a full quota or a rate limit, can pass.
_ATLAS = 8000
_ATLAS_KINDS = {
    "bad auth|authentication failed|no sni name": _AUTHENTICATION_FAILED,
    "not allowed to do action|not authorized|requires authentication": UNAUTHORIZED,
    "atlas tier|cmd_not_allowed|cannot create a new|is too long": _COMMAND_NOT_SUPPORTED,
}
# The codes after BadValue are
# FailedToParse, IllegalOperation, CommandNotFound, InvalidOptions, InvalidNamespace,
# CommandNotSupported, DocumentValidationFailure, APIStrictError, DatabaseDifferCase
_UNSUPPORTED = (BAD_VALUE, 9, 20, 59, 72, 73, 115, 121, 323, 13297)
# The codes after DuplicateKey are
# TypeMismatch, PathNotViable, IndexOptionsConflict, IndexKeySpecsConflict, DataCorruptionDetected
_DAMAGED = (DUPLICATE_KEY, 14, 28, 85, 86, 378)


def translate(error: Exception, location: str) -> WorldError:
    if isinstance(error, WorldError):
        return error
    if isinstance(error, errors.OperationFailure):
        return _from_server(error, location)
    if isinstance(error, TimeoutError | errors.NetworkTimeout | errors.WaitQueueTimeoutError):
        return Unavailable(
            f"MongoDB did not answer in time ({location}). Check the address and the server's load."
        )
    if isinstance(error, errors.NotPrimaryError):
        return Unavailable(
            f"MongoDB is not a primary now ({location}). Retry, or connect to the whole replica "
            "set."
        )
    if isinstance(error, errors.ConnectionFailure) and is_tls_refusal(error):
        return _tls_refused(location)
    if isinstance(error, errors.ConfigurationError):
        if "DNS" in str(error) or "resolution" in str(error):
            return Unavailable(
                f"Cannot look up MongoDB's address ({location}). Check the host's name."
            )
        return Invalid(
            f"The driver cannot use this MongoDB ({location}). Check the URL and the server's "
            "version."
        )
    if isinstance(error, errors.InvalidOperation | RuntimeError):
        return Invalid(
            f"The MongoDB client is closed or belongs to another event loop ({location}). Use an "
            "open one."
        )
    if isinstance(error, InvalidBSON):
        return damaged(location, "a document cannot be decoded")
    return Unavailable(
        f"Cannot reach MongoDB ({location}): {type(error).__name__}. Check the address, and that "
        "a primary runs."
    )


def why_unreachable(topology: TopologyDescription, location: str) -> Invalid | None:
    """Return the error for a wrong setting that the driver has met while it sought a server."""
    servers = topology.server_descriptions().values()
    # The driver forgets a server that answers as a member of another set, or of none.
    if not servers:
        return Invalid(
            f"No server is in the replica set that the URL names ({location}). Check replicaSet."
        )
    if all(is_tls_refusal(server.error) for server in servers):
        return _tls_refused(location)
    return None


def _tls_refused(location: str) -> Invalid:
    return Invalid(
        f"Cannot verify MongoDB's certificate, or it refuses ours ({location}). Check the host, "
        "and tlsCAFile and tlsCertificateKeyFile in the URL."
    )


def damaged(location: str, what: str) -> Corrupt:
    return Corrupt(
        f"The data in MongoDB is not as durable-world left it ({location}): {what}. Inspect it."
    )


def _from_server(error: errors.OperationFailure, location: str) -> WorldError:
    details = error.details or {}
    # A bulk write lists its failures, and any other request is its own failure.
    failures = details.get("writeErrors") or details.get("writeConcernErrors") or [details]
    first = failures[0]
    code = first.get("code")
    # What follows a brace echoes the request, with its payloads.
    said = str(first.get("errmsg", "no reason given")).partition("{")[0][:200].rstrip(". :")
    if code == _ATLAS:
        for words, meaning in _ATLAS_KINDS.items():
            if re.search(words, said, re.IGNORECASE):
                code = meaning
    if code in _LOGIN:
        return Invalid(
            f"MongoDB refused the login ({location}): {said}. Check the user, password and "
            "authSource."
        )
    if code == UNAUTHORIZED:
        return Invalid(
            f"MongoDB refused ({location}): {said}. Log in as a user with readWrite on the "
            "database."
        )
    if code in _UNSUPPORTED:
        return Invalid(f"MongoDB refused the request ({location}): {said}.")
    if code in _DAMAGED:
        return damaged(location, said)
    remedy = "Retry."
    if "space quota" in said:
        remedy = "Delete runs, or raise the quota."
    return Unavailable(f"MongoDB cannot serve the request now ({location}): {said}. {remedy}")
