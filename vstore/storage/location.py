"""Where a store or a source is. A location never holds a secret, so it may be shown and pickled."""

import os
import re
from typing import Self
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from msgspec import Struct
from msgspec.structs import replace

from vstore.errors import UsageError, unknown_name
from vstore.storage.credentials import profile_settings

type PathLike = str | os.PathLike[str]

_SCHEMES = {"s3": "s3", "gs": "gs", "gcs": "gs", "az": "az", "azure": "az"}
_SETTINGS = ("endpoint", "region", "anonymous", "account")


class Location(Struct, frozen=True):
    """A local folder, or a prefix in a bucket together with the settings to reach it."""

    scheme: str
    path: str
    bucket: str = ""
    endpoint: str | None = None
    region: str | None = None
    account: str | None = None
    anonymous: bool = False

    @classmethod
    def parse(cls, given: PathLike, saved: "Location | None" = None) -> Self:
        """A path, or a URL such as `s3://bucket/prefix?endpoint=...&region=...&anonymous=true`.

        A setting that the URL lacks comes from `saved`, if that is in the same bucket, or else
        from the environment. A `?` that no `name=` follows is part of the path.
        """
        if not isinstance(given, str | os.PathLike):
            raise UsageError(f"Expected a path or URL, got a {type(given).__name__}.")
        text = os.fspath(given)
        scheme, separator, rest = text.partition("://")
        if not separator or re.search(r"[?/]", scheme):
            return cls("file", os.path.abspath(os.path.expanduser(text)))
        if scheme == "file":
            return cls("file", os.path.abspath(unquote(rest)))
        if scheme not in _SCHEMES:
            raise UsageError(unknown_name("URL scheme", scheme, ["file", "s3", "gs", "az"]))
        query = ""
        if with_query := re.fullmatch(r"(.*)\?(\w+=[^?]*)", rest, re.DOTALL):
            rest, query = with_query.groups()
        bucket, _, path = rest.partition("/")
        settings = dict(parse_qsl(query))
        if unknown := settings.keys() - _SETTINGS:
            raise UsageError(unknown_name("URL setting", min(unknown), _SETTINGS))
        scheme = _SCHEMES[scheme]
        if saved is not None and (saved.scheme, saved.bucket) == (scheme, bucket):
            settings = saved.settings | settings
        settings = _in_environment(scheme) | settings
        if scheme == "s3" and not {"endpoint", "region"} <= settings.keys():
            settings = profile_settings() | settings
        if "@" in rest.partition("/")[0] or "@" in urlsplit(settings.get("endpoint", "")).netloc:
            raise UsageError("Keep credentials out of URLs: set them in the environment.")
        if not bucket:
            raise UsageError(f"{text} names no bucket.")
        anonymous = settings.pop("anonymous", "").lower() in ("1", "true", "yes")
        return cls(scheme, path.strip("/"), bucket, anonymous=anonymous, **settings)

    @property
    def is_local(self) -> bool:
        return self.scheme == "file"

    @property
    def settings(self) -> dict[str, str]:
        """The settings in force, as a URL spells them."""
        values = {name: getattr(self, name) for name in _SETTINGS}
        return {name: "true" if value is True else value for name, value in values.items() if value}

    @property
    def needs_keys(self) -> bool:
        return self.scheme == "s3" and not self.anonymous

    @property
    def allows_http(self) -> bool:
        return (self.endpoint or "").startswith("http://")

    @property
    def bucket_url(self) -> str:
        return f"{self.scheme}://{self.bucket}"

    @property
    def url_prefix(self) -> str:
        """The URL with a trailing slash, not percent-encoded."""
        path = self.path.strip("/")
        return f"{self.scheme}://{self.bucket}/{path}{'/' if path else ''}"

    def child(self, relative: str) -> str:
        """The local path, or the key in the bucket, of a file below this location."""
        return f"{self.path.rstrip('/')}/{relative}" if self.path else relative

    def below(self, folder: str) -> Self:
        return replace(self, path=self.child(folder))

    def require_fit_for_urls(self) -> None:
        """Icechunk names stores and sources by URL."""
        if re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", self.path):
            raise UsageError(
                f"The path {self} has control characters or bytes that are not UTF-8, so it cannot "
                "be put in a URL. Rename it, or make a link to it (ln -s) and give the link."
            )

    def show(self, relative: str) -> str:
        prefix = "" if self.is_local else f"{self.scheme}://{self.bucket}/"
        return prefix + self.child(relative)

    def holds(self, other: "Location") -> bool:
        """Whether `other` is this location or lies below it."""
        resolve = os.path.realpath if self.is_local else str
        mine, theirs = (f"{resolve(place.path)}/".lstrip("/") for place in (self, other))
        same_storage = (self.scheme, self.bucket) == (other.scheme, other.bucket)
        return same_storage and theirs.startswith(mine)

    def __str__(self) -> str:
        if self.is_local:
            return self.path
        query = urlencode(self.settings, safe=":/")
        return f"{self.scheme}://{self.bucket}/{self.path}" + (f"?{query}" if query else "")


def _in_environment(scheme: str) -> dict[str, str]:
    variables: dict[str, dict[str, tuple[str, ...]]] = {
        "s3": {
            "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
            "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
        },
        "az": {"account": ("AZURE_STORAGE_ACCOUNT_NAME",)},
    }
    return {
        setting: os.environ[name]
        for setting, names in variables.get(scheme, {}).items()
        for name in reversed(names)
        if os.environ.get(name)
    }
