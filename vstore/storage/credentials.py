"""S3 credentials and profiles, found as the AWS command line finds them.

Icechunk and obstore are always handed keys. Left to themselves they would look in different places,
and obstore would ask the instance metadata service even where that is switched off.
"""

import os
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from vstore.errors import AccessError, UsageError

_REUSE_SECONDS = 60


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
    if not os.path.isfile(os.path.expanduser(os.environ.get("AWS_CONFIG_FILE", "~/.aws/config"))):
        return {}
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    session = Session()
    try:
        profile = session.get_scoped_config()
    except BotoCoreError as error:
        raise UsageError(f"Cannot use the AWS profile: {error}") from None
    services = session.full_config.get("services", {}).get(profile.get("services"), {})
    settings = {
        "region": profile.get("region"),
        "endpoint": services.get("s3", {}).get("endpoint_url") or profile.get("endpoint_url"),
    }
    return {name: value for name, value in settings.items() if value}
