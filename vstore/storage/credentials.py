"""Credentials: those for S3 as the AWS command line finds them, and passwords of web servers.

Icechunk and obstore are always handed keys. Left to themselves they would look in different places,
and obstore would ask the instance metadata service even where that is switched off.
"""

import netrc
import os
import threading
import time
from base64 import b64encode
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from vstore.errors import AccessError, UsageError

_REUSE_SECONDS = 60
_THIS_MACHINE = ("localhost", "127.0.0.1", "[::1]")


@dataclass(frozen=True, repr=False)
class Keys:
    access_key_id: str
    secret_access_key: str
    session_token: str | None


class RenewalError(Exception):
    """A source of credentials that worked before has failed."""


@dataclass
class _Chain:
    """botocore's credentials under one set of variables, and the keys that they gave last."""

    credentials: Any = None
    keys: Keys | None = None
    good_until: float = 0.0
    lock: threading.Lock = field(default_factory=threading.Lock)


_chains: dict[frozenset[tuple[str, str]], _Chain] = {}


def _chain() -> _Chain:
    names = (name for name in os.environ if name.startswith("AWS_") or name == "HOME")
    return _chains.setdefault(frozenset((name, os.environ[name]) for name in names), _Chain())


def keys_in_environment() -> Keys | None:
    key_id, secret = os.environ.get("AWS_ACCESS_KEY_ID"), os.environ.get("AWS_SECRET_ACCESS_KEY")
    if key_id and secret:
        return Keys(key_id, secret, os.environ.get("AWS_SESSION_TOKEN") or None)
    return None


def current_keys() -> Keys:
    """Those of the environment, a profile, single sign-on, a container or the machine's role."""
    if keys := keys_in_environment():
        return keys
    chain = _chain()
    with chain.lock:
        # botocore renews a short-lived token each time that it is asked.
        if chain.keys is None or time.monotonic() >= chain.good_until:
            chain.keys = _look_up(chain)
            chain.good_until = time.monotonic() + _REUSE_SECONDS
        return chain.keys


def _look_up(chain: _Chain) -> Keys:
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    try:
        chain.credentials = chain.credentials or Session().get_credentials()
        frozen = chain.credentials.get_frozen_credentials() if chain.credentials else None
    except (BotoCoreError, ClientError, OSError, RuntimeError, ValueError) as error:
        if chain.keys:
            raise RenewalError(f"the credentials could not be renewed: {error}") from None
        raise AccessError(f"Cannot get AWS credentials: {error}") from None
    if frozen is None:
        if chain.keys:
            raise RenewalError("the credentials have disappeared")
        raise AccessError(
            "No AWS credentials were found. Set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY; for a public bucket, add ?anonymous=true to its URL."
        )
    return Keys(frozen.access_key, frozen.secret_key, frozen.token)


def discard(refused: Keys) -> None:
    """Look anew next time: another program may have put a fresh token into a file."""
    chain = _chain()
    with chain.lock:
        if chain.keys == refused:
            chain.credentials, chain.good_until = None, 0.0


def profile_settings() -> dict[str, str]:
    """The region and endpoint of the profile in use, by their names in a URL."""
    return {name: value for name, value in _profile().items() if value and name != "ca_bundle"}


def ca_bundle() -> str | None:
    """The file of certificates that `AWS_CA_BUNDLE` or the profile names."""
    named = os.environ.get("AWS_CA_BUNDLE") or _profile().get("ca_bundle")
    if not named:
        return None
    version = _version(named)
    if version is None or not _holds_certificates(version):
        raise UsageError(
            f"AWS_CA_BUNDLE or the profile names {named}, which is no file of PEM certificates."
        )
    return version[0]


@lru_cache(maxsize=1)
def _holds_certificates(version: tuple[str, int, int]) -> bool:
    try:
        return b"-----BEGIN" in Path(version[0]).read_bytes()
    except OSError:
        return False


def _version(path: str) -> tuple[str, int, int] | None:
    """Changes with the file, and is None if there is none."""
    try:
        status = os.stat(path := os.path.expanduser(path))
    except OSError:
        return None
    return path, status.st_ctime_ns, status.st_size


def _profile() -> dict[str, str]:
    version = _version(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"))
    names = os.environ.get("AWS_PROFILE"), os.environ.get("AWS_DEFAULT_PROFILE")
    return _read_profile(version, names) if version else {}


@lru_cache(maxsize=1)
def _read_profile(*_key: object) -> dict[str, str]:
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    session = Session()
    try:
        profile = session.get_scoped_config()
    except BotoCoreError as error:
        raise UsageError(f"Cannot use the AWS profile: {error}") from None
    services = session.full_config.get("services", {}).get(profile.get("services"), {})
    return {
        "region": profile.get("region"),
        "endpoint": services.get("s3", {}).get("endpoint_url") or profile.get("endpoint_url"),
        "ca_bundle": profile.get("ca_bundle"),
    }


def web_headers(scheme: str, host: str) -> dict[str, str]:
    """The password that `~/.netrc` has for this very host; without a login it is a bearer token.

    Any store can name any host, so the entry `default` is not used, and nothing crosses a network
    without TLS.
    """
    version = _version(os.environ.get("NETRC", "~/.netrc"))
    if version is None or not (scheme == "https" or host in _THIS_MACHINE):
        return {}
    login, _, password = _read_netrc(version).get(host, ("", "", ""))
    if not password or host == "default":
        return {}
    basic = b64encode(f"{login}:{password}".encode()).decode()
    return {"Authorization": f"Basic {basic}" if login else f"Bearer {password}"}


@lru_cache(maxsize=1)
def _read_netrc(version: tuple[str, int, int]) -> dict[str, Any]:
    try:
        return netrc.netrc(version[0]).hosts
    except netrc.NetrcParseError as error:
        # Its message may quote a password.
        raise UsageError(f"Cannot read line {error.lineno} of {version[0]}.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {version[0]}: {error.strerror}") from None
