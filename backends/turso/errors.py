"""From what a database or a network says to the contract's errors, with no token in them."""

import os
import re
import ssl
from dataclasses import dataclass, field

from world import Corrupt, Invalid, Unavailable, WorldError

_JWT = re.compile(r"eyJ[\w.-]+")

# tursodb gives all its errors one code, so each kind is known by SQLite's words too.
_BUSY = re.compile("sqlite_busy|sqlite_locked|database is (locked|busy)|database snapshot is stale")
_DENIED = re.compile("^auth_|sqlite_auth|sqlite_perm|not authorized|unauthorized")
_NOT_A_DATABASE = re.compile("sqlite_notadb|not a database")
_MISSING = re.compile("no such (table|column)|has no column")
_DAMAGED = re.compile(
    "sqlite_corrupt|sqlite_constraint|malformed|corrupt database|constraint failed|already exists"
)
_UNSUPPORTED = re.compile(
    "sqlite_toobig|too_large|sql_parse_error|parse error|syntax error|too many sql|unsupported"
)


class Busy(Unavailable):
    """The database said that another connection has its lock.

    Nothing was written, so trying again is safe.
    """


@dataclass(frozen=True, slots=True)
class Errors:
    """Words the errors of one database."""

    location: str
    token: str | None = field(default=None, repr=False)

    def from_database(self, code: str, message: str) -> WorldError:
        text, said = f"{code} {message}".lower(), self._quote(message)
        if _BUSY.search(text):
            return Busy(
                f"Another connection keeps the database locked ({self.location}). End its "
                "transaction."
            )
        if _DENIED.search(text):
            return self._denied()
        if _NOT_A_DATABASE.search(text):
            return Corrupt(
                f"{self.location} is not a SQLite database, or is damaged or encrypted. Check the "
                "path."
            )
        if _MISSING.search(text):
            return Corrupt(
                f"The namespace was destroyed or its tables changed ({self.location}): {said}. "
                "Open the World again."
            )
        if _DAMAGED.search(text):
            return Corrupt(
                f"The data is not as durable-world left it ({self.location}): {said}. Inspect it."
            )
        if _UNSUPPORTED.search(text):
            return Invalid(f"The database does not take the request ({self.location}): {said}.")
        if code == "CLIENT_CLOSED":
            return Invalid("The application's libsql client is closed. Close the World before it.")
        remedy = "Free some disk space." if "disk is full" in text else "Retry."
        return Unavailable(
            f"The database cannot serve the request now ({self.location}): {said}. {remedy}"
        )

    def from_status(self, status: int, message: str = "") -> WorldError:
        if status in (401, 403):
            return self._denied()
        if 300 <= status < 400:
            return Invalid(
                f"{self.location} redirects, and the token is sent nowhere else. Use the final "
                "address."
            )
        answer = f"HTTP {status}: {self._quote(message)}" if message.strip() else f"HTTP {status}"
        if status == 413:
            return Invalid(
                f"The request is larger than the server takes ({self.location}). Store smaller "
                "values."
            )
        if 400 <= status < 500 and status not in (408, 409, 423, 425, 429):
            return Invalid(
                f"The server refused ({self.location}) with {answer}. Check the URL and the token."
            )
        remedy = (
            "If it is tursodb, add ?close=0 to the URL."
            if "variant `close`" in message
            else "Retry."
        )
        return Unavailable(f"The server failed ({self.location}) with {answer}. {remedy}")

    def from_network(self, error: BaseException) -> WorldError:
        """A driver's own words are never quoted: they may hold the request's headers."""
        if isinstance(error, ssl.SSLCertVerificationError):
            return Invalid(
                f"Cannot verify the TLS certificate of {self.location}. Check the host, or "
                "SSL_CERT_FILE."
            )
        number = (
            (error.errno or 0)
            if isinstance(error, OSError) and not isinstance(error, ssl.SSLError)
            else 0
        )
        reason = os.strerror(number) if number > 0 else type(error).__name__
        return Unavailable(
            f"Cannot reach {self.location}: {reason}. Check the address, and that the server runs."
        )

    def malformed(self) -> Unavailable:
        """The request may have been carried out all the same."""
        return Unavailable(
            f"The reply from {self.location} is not what Hrana specifies. Check the URL and any "
            "proxy."
        )

    def _denied(self) -> Invalid:
        return Invalid(
            f"Access was refused ({self.location}). Set WORKFLOW_TURSO_AUTH_TOKEN to a read-write "
            "token."
        )

    def _quote(self, message: str) -> str:
        if self.token:
            message = message.replace(self.token, "***")
        line = _JWT.sub("***", message.strip().partition("\n")[0])[:200]
        return "".join(filter(str.isprintable, line)).rstrip(".")
