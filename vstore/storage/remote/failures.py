"""What the error of a request means: its cause in plain words, and whether it may pass."""

import re
from http.client import responses
from typing import Any, NamedTuple

from vstore.storage.credentials import RenewalError

UNTRUSTED_CERTIFICATE = "its TLS certificate is not trusted"

_PASSING_CODES = (
    "InternalError",
    "RequestTimeout",
    "ServiceUnavailable",
    "SlowDown",
    "XMinioServer",
)
_REGION_CODES = ("AuthorizationHeaderMalformed", "IllegalLocationConstraint", "PermanentRedirect")
_BROKEN_CONNECTION = re.compile(r"HTTP error|dispatch failure|streaming error|timeout error")
_CAUSES = {
    "timed ?out": "timed out",
    "connection ?refused": "connection refused",
    "connection ?reset": "connection reset",
    "dns error": "its host name is not found",
}


class Failure(NamedTuple):
    cause: str
    may_pass: bool
    suggests_region: bool = False
    """A bucket that is asked in the wrong region may answer so."""


class StatusError(Exception):
    """An answer of a web server that brings no data. Its argument is the status."""


def diagnose(error: Exception) -> Failure | None:
    """None if neither the server nor the network is at fault."""
    if isinstance(error, RenewalError):
        return Failure(str(error), may_pass=True)
    if isinstance(error, StatusError):
        return _of_status(error.args[0])
    # By the module, so that no library is imported only to be ruled out.
    match type(error).__module__.partition(".")[0]:
        case "botocore":
            return _of_botocore(error)
        case "urllib3":
            return _of_connection(error)
        case "icechunk" | "obstore":
            return _of_rust(error)
    return None


def _of_status(status: int, code: str = "") -> Failure:
    is_busy = status in (408, 429) or (status >= 500 and status != 501)
    cause = f"{status} {responses.get(status, '')}".strip() + (f", {code}" if code else "")
    return Failure(cause, is_busy or code.startswith(_PASSING_CODES), status in (301, 307, 400))


def _of_botocore(error: Any) -> Failure | None:
    from botocore import exceptions, parsers

    if isinstance(error, exceptions.ClientError):
        status, code = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"]
        return _of_status(status, "" if code.get("Code") == str(status) else code.get("Code") or "")
    if isinstance(error, exceptions.ConnectionError | exceptions.HTTPClientError):
        return _of_connection(error)
    if isinstance(error, exceptions.IncompleteReadError):
        return Failure("the connection broke", may_pass=True)
    if isinstance(error, parsers.ResponseParserError):
        return Failure("the answer is no listing of a bucket", may_pass=False)
    return None


def _of_connection(error: BaseException | None) -> Failure:
    """botocore and urllib3 wrap the error of the socket."""
    import socket
    import ssl

    while error is not None:
        match error:
            case ssl.SSLCertVerificationError():
                return Failure(UNTRUSTED_CERTIFICATE, may_pass=False)
            case TimeoutError():
                return Failure("timed out", may_pass=True)
            case ConnectionRefusedError():
                return Failure("connection refused", may_pass=True)
            case ConnectionResetError():
                return Failure("connection reset", may_pass=True)
            case socket.gaierror():
                return Failure("its host name is not found", may_pass=True)
        error = error.__cause__ or error.__context__
    return Failure("the connection broke", may_pass=True)


def _of_rust(error: Exception) -> Failure | None:
    """Icechunk and obstore each have one type for most failed requests, so the text must tell."""
    text = str(error).partition("\n\ncontext:")[0]
    found = re.search(r'(?:<Code>|code: (?:Some\()?")(\w+)', text)
    code = found[1] if found else ""
    if status := re.search(r"status code: (\d{3})", text):
        return _of_status(int(status[1]), code)
    if "redirect without LOCATION" in text:
        return _of_status(301)
    if "service error" in text or getattr(error, "kind", None) == "throttled":
        # An answer without a code comes from a proxy or a load balancer, or answers a HEAD.
        return Failure(
            code or "an error from the server",
            may_pass=not code or code.startswith(_PASSING_CODES),
            suggests_region=not code or code.startswith(_REGION_CODES),
        )
    if "certificate" in text.lower():
        return Failure(UNTRUSTED_CERTIFICATE, may_pass=False)
    if _BROKEN_CONNECTION.search(text):
        causes = (cause for sign, cause in _CAUSES.items() if re.search(sign, text, re.I))
        return Failure(next(causes, "the connection broke"), may_pass=True)
    return None
