"""Where a store or a source is. A location never holds a secret, so it may be shown and pickled."""

import os
import posixpath
import re
from collections.abc import Iterator
from itertools import chain
from typing import Self
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

from msgspec import Struct
from msgspec.structs import replace

from vstore.errors import UsageError, unknown_name
from vstore.storage.credentials import profile_settings

type PathLike = str | os.PathLike[str]

_SCHEMES = {"s3": "s3", "gs": "gs", "gcs": "gs", "az": "az", "azure": "az"}
_SETTINGS = ("endpoint", "region", "anonymous", "account")
_WEB = ("http", "https")
_VARIABLES: dict[str, dict[str, tuple[str, ...]]] = {
    "s3": {
        "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
        "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    },
    "az": {
        "endpoint": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
        "account": ("AZURE_STORAGE_ACCOUNT_NAME",),
    },
}
# Anyone can rent other names below these domains, such as that of a load balancer.
_PROVIDERS = {
    "s3": r"s3(-fips)?(\.dualstack)?([.-][a-z]{2}(-[a-z]+)+-\d)?\.amazonaws\.com(\.cn)?",
    "gs": r"storage\.googleapis\.com",
    "az": r"[a-z0-9]+\.(blob|dfs)\.core\.windows\.net",
}


class Location(Struct, frozen=True):
    """A folder on disk or on a web server, or a prefix in a bucket and the settings to reach it."""

    scheme: str
    path: str
    bucket: str = ""
    """For a web server, its host and port."""
    endpoint: str | None = None
    region: str | None = None
    account: str | None = None
    anonymous: bool = False
    is_untrusted: bool = False
    """Only a store, which anyone may have made, names the endpoint. It gets no credentials."""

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
        if scheme.lower() in _WEB:
            return cls._parse_web(scheme.lower(), rest)
        if scheme not in _SCHEMES:
            raise UsageError(unknown_name("URL scheme", scheme, ["file", "s3", "gs", "az", *_WEB]))
        query = ""
        if with_query := re.fullmatch(r"(.*)\?(\w+=[^?]*)", rest, re.DOTALL):
            rest, query = with_query.groups()
        bucket, _, path = rest.partition("/")
        settings = dict(parse_qsl(query))
        if unknown := settings.keys() - _SETTINGS:
            raise UsageError(unknown_name("URL setting", min(unknown), _SETTINGS))
        scheme = _SCHEMES[scheme]
        is_untrusted = False
        if saved is not None and (saved.scheme, saved.bucket) == (scheme, bucket):
            is_untrusted = saved.is_untrusted and "endpoint" not in settings
            settings = saved.settings | settings
        settings = _in_environment(scheme) | settings
        if scheme == "s3" and not {"endpoint", "region"} <= settings.keys():
            settings = profile_settings() | settings
        if "@" in rest.partition("/")[0] or "@" in urlsplit(settings.get("endpoint", "")).netloc:
            raise UsageError("Keep credentials out of URLs: set them in the environment.")
        if not bucket:
            raise UsageError(f"{text} names no bucket.")
        anonymous = settings.pop("anonymous", "").lower() in ("1", "true", "yes")
        place = cls(scheme, path.strip("/"), bucket, anonymous=anonymous, is_untrusted=is_untrusted)
        return replace(place, **settings)

    @classmethod
    def _parse_web(cls, scheme: str, rest: str) -> Self:
        host, _, path = rest.partition("#")[0].partition("/")
        if "@" in host or re.search(r"\?[\w-]+=", rest):
            raise UsageError(
                "A store keeps the URL of its source, so that may hold no password, token or "
                "other query. Put a password or a token in ~/.netrc."
            )
        found = re.fullmatch(r"([\w.-]+|\[[0-9a-f:]+\])(?::(\d{1,5}))?", host.lower())
        if not found or int(found[2] or 0) > 65535:
            raise UsageError(f"{scheme}://{rest} names no server.")
        # Icechunk would drop the usual port from a reference, and then not find its container.
        host = found[0].removesuffix(":443" if scheme == "https" else ":80")
        path = re.sub(r"(^|/)index\.html?$", "", unquote(path, errors="surrogateescape"))
        return cls(scheme, posixpath.normpath(f"/{path}").strip("/"), host)

    def as_named_by(self, store: "Location") -> Self:
        """This source as read from a store: trusted if it is the provider's, or the user's own."""
        if self.scheme not in _PROVIDERS:
            return self
        endpoint = (self.endpoint or "").rstrip("/")
        # These become part of a host's name.
        is_plain = re.fullmatch(r"[\w.-]*", f"{self.bucket}{self.region or ''}{self.account or ''}")
        if not endpoint or re.fullmatch(f"https://{_PROVIDERS[self.scheme]}", endpoint):
            return replace(self, is_untrusted=not is_plain)
        given = [store.endpoint or ""] if store.scheme == self.scheme else []
        own = (one.rstrip("/") for one in chain(given, _own_endpoints(self.scheme)))
        return replace(self, is_untrusted=endpoint not in own)

    @property
    def is_local(self) -> bool:
        return self.scheme == "file"

    @property
    def is_web(self) -> bool:
        return self.scheme in _WEB

    @property
    def settings(self) -> dict[str, str]:
        """The settings in force, as a URL spells them."""
        values = {name: getattr(self, name) for name in _SETTINGS}
        return {name: "true" if value is True else value for name, value in values.items() if value}

    @property
    def signs(self) -> bool:
        """Whether requests carry the user's credentials for a cloud."""
        return self.scheme in _PROVIDERS and not (self.anonymous or self.is_untrusted)

    @property
    def needs_keys(self) -> bool:
        return self.scheme == "s3" and self.signs

    @property
    def endpoint_variable(self) -> str | None:
        return {"s3": "AWS_ENDPOINT_URL", "az": "AZURE_STORAGE_ENDPOINT"}.get(self.scheme)

    @property
    def top(self) -> Self:
        """The whole bucket."""
        return replace(self, path="")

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
        """The path or URL of a file below this location."""
        path = self.child(relative)
        if self.is_web:
            path = quote(path, safe="/*[]:,=@", errors="surrogateescape")
        return path if self.is_local else f"{self.bucket_url}/{path}"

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
        return self.top.show(self.path) + (f"?{query}" if query else "")


def _in_environment(scheme: str) -> dict[str, str]:
    return {
        setting: os.environ[name]
        for setting, names in _VARIABLES.get(scheme, {}).items()
        for name in reversed(names)
        if os.environ.get(name)
    }


def _own_endpoints(scheme: str) -> Iterator[str]:
    for name in _VARIABLES.get(scheme, {}).get("endpoint", ()):
        yield os.environ.get(name, "")
    if scheme == "s3":
        yield profile_settings().get("endpoint", "")
