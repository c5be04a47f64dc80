"""Translating the driver's errors into the contract's.

A message quotes only the server's own words, because the driver's may hold the URL and password.
"""

from bson.errors import InvalidBSON
from pymongo import errors

from world import Corrupt, Invalid, Unavailable, WorldError

DUPLICATE_KEY = 11000
NAMESPACE_EXISTS = 48
UNAUTHORIZED = 13
BAD_VALUE = 2

_LOGIN = (18, 334, 8000)  # AuthenticationFailed, MechanismUnavailable, and what Atlas says instead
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
    if isinstance(error, errors.ConnectionFailure) and "CERTIFICATE_VERIFY_FAILED" in str(error):
        return Invalid(
            f"Cannot verify MongoDB's certificate ({location}). Check tlsCAFile in the URL."
        )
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
    return Unavailable(f"MongoDB cannot serve the request now ({location}): {said}. Retry.")
