"""From the driver's errors to the contract's.

Only the server's own words are quoted, and never those on a login.
"""

import os
import ssl

from redis import exceptions

from backends.redis.options import URL
from world import Invalid, Unavailable, WorldError


def translate(error: Exception, location: str) -> WorldError:
    if isinstance(error, WorldError):
        return error
    if isinstance(error, exceptions.AuthenticationError):
        return _refused_login(location)
    if isinstance(error, exceptions.ResponseError | exceptions.BusyLoadingError):
        return _from_server(error, location)
    if isinstance(error, TimeoutError | exceptions.TimeoutError):
        return Unavailable(
            f"Redis did not answer in time ({location}). Check the server's load and the network."
        )
    cause = error.__cause__ or error.__context__ or error
    number = (cause.errno or 0) if isinstance(cause, OSError) else 0
    if "max number of clients" in str(error):
        reason = "it has too many clients"
    elif number > 0 and not isinstance(cause, ssl.SSLError):
        reason = os.strerror(number)
    else:
        reason = type(cause).__name__
    return Unavailable(
        f"Cannot reach Redis ({location}): {reason}. Check the address, and that the server runs."
    )


def translate_connect(error: Exception, location: str) -> WorldError:
    """While connecting, what the client or the server cannot make sense of is a wrong setting."""
    cause = error.__cause__ or error.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        return Invalid(
            f"Cannot verify the certificate of Redis ({location}). Check the host and "
            f"ssl_ca_certs in {URL}."
        )
    if isinstance(error, exceptions.ResponseError) and not str(error).startswith("BUSY"):
        if "DB index" in str(error) or "SELECT" in str(error):
            return Invalid(
                f"Redis has no such database ({location}). Correct its number; a cluster has only "
                "0."
            )
        return _refused_login(location)
    if type(error) is exceptions.RedisError:
        return Invalid(f"Cannot use the options in {URL} ({location}). Check their values.")
    return translate(error, location)


def _refused_login(location: str) -> Invalid:
    return Invalid(f"Redis refused the login ({location}). Check the user and password in {URL}.")


def _from_server(error: exceptions.RedisError, location: str) -> WorldError:
    # The server goes on to quote a refused command's arguments.
    said = str(error).partition(", with args")[0].partition(" script: ")[0][:200].rstrip(".")
    if isinstance(error, exceptions.OutOfMemoryError):
        return Unavailable(
            f"Redis is full ({location}), and stored nothing. Raise its maxmemory, or delete runs."
        )
    if (
        isinstance(error, exceptions.NoPermissionError)
        or "ACL failure" in said
        or "can't run this command" in said
    ):
        return Invalid(
            f"Redis refused ({location}): {said}. Grant the user the rights that docs/redis.md "
            "lists."
        )
    if said.startswith(("unknown command", "Protocol error")):
        return Invalid(
            f"Redis refused the request ({location}): {said}. Check the server's settings."
        )
    remedy = (
        "Connect to a primary that takes writes."
        if isinstance(error, exceptions.ReadOnlyError)
        else "Retry."
    )
    return Unavailable(f"Redis cannot serve the request now ({location}): {said}. {remedy}")
