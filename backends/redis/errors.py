"""Translating redis-py's errors into the contract's.

A message quotes only the server's own words, and never its reply to a login, which may hold the
password.
"""

from redis import exceptions

from backends.network import failure_reason, is_tls_refusal
from world import Invalid, Unavailable, WorldError

URL = "WORKFLOW_REDIS_URI"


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
    return Unavailable(
        f"Cannot reach Redis ({location}): {_reason(error)}. Check the address, that the server "
        "runs, and whether it needs rediss://."
    )


def _reason(error: Exception) -> str:
    if "max number of clients" in str(error):
        return "it has too many clients"
    return failure_reason(error.__cause__ or error.__context__ or error)


def translate_connect(error: Exception, location: str) -> WorldError:
    """Translate an error from connecting, when anything malformed must be a wrong setting."""
    if is_tls_refusal(error) or is_tls_refusal(error.__cause__ or error.__context__):
        return Invalid(
            f"Cannot verify the certificate of Redis, or it refuses ours ({location}). Check the "
            f"host, the port, ssl_ca_certs and ssl_certfile in {URL}."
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


def disagreement(location: str) -> Unavailable:
    return Unavailable(
        f"The nodes of the Redis cluster disagree on who holds the data ({location}). Retry."
    )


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
    if said.startswith(("unknown command", "Protocol error", "max request size")):
        return Invalid(
            f"Redis refused the request ({location}): {said}. Check the server's settings."
        )
    remedy = "Retry."
    if isinstance(error, exceptions.ReadOnlyError):
        remedy = "Connect to a primary that takes writes."
    return Unavailable(f"Redis cannot serve the request now ({location}): {said}. {remedy}")
