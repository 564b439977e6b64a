"""Many records in little memory: what the files of an archive have in common is held once."""

from typing import Any

from msgspec import Raw, Struct, json
from msgspec.structs import astuple, force_setattr

from vstore.schema.records import FileRecord, GroupRecord, VariableRecord

_KEPT = 1 << 14
_LONGEST_KEPT_VARIABLE = 1 << 14
_GROUPS_AT = FileRecord.__struct_fields__.index("groups")


class _EncodedGroup(Struct, frozen=True, gc=False):
    attrs: str
    time_group: str
    variables: dict[str, Raw]


class EncodedRecord(FileRecord, frozen=True, gc=False):
    """A record whose variables are still JSON. Most of them, a pool has met before."""

    groups: dict[str, _EncodedGroup]  # type: ignore[assignment]


class RecordPool:
    """Parts with numbers are told apart by their JSON, as equality takes 1 for 1.0."""

    def __init__(self) -> None:
        self._variables: dict[bytes, VariableRecord] = {}
        self._parts: dict[Any, Any] = {}
        self._decode_variable = json.Decoder(VariableRecord).decode
        self._decode_record = json.Decoder(EncodedRecord).decode

    def from_json(self, text: bytes) -> FileRecord:
        return self.decoded(self._decode_record(text))

    def decoded(self, encoded: EncodedRecord) -> FileRecord:
        """Raises msgspec's errors for a damaged record."""
        if len(self._variables) + len(self._parts) > _KEPT:
            self._variables.clear()
            self._parts.clear()
        known, share = self._variables.get, self._parts.setdefault
        groups = {}
        for path, group in encoded.groups.items():
            variables = {
                name: known(text := bytes(raw)) or self._new_variable(text)
                for name, raw in group.variables.items()
            }
            groups[path] = GroupRecord(share(group.attrs, group.attrs), group.time_group, variables)
        for time in encoded.times.values():
            self._share(time, "name", "attrs", "calendar")
        fields = list(astuple(encoded))
        fields[_GROUPS_AT] = groups
        return FileRecord(*fields)

    def _new_variable(self, text: bytes) -> VariableRecord:
        variable = self._decode_variable(text)
        self._share(variable, "source", "dtype", "dims", "shape", "attrs", "units")
        for name in ("coding", "layout", "axes", "periods"):
            if part := getattr(variable, name):
                force_setattr(variable, name, self._parts.setdefault(json.encode(part), part))
        if variable.grib:
            self._share(variable.grib, "keys", "ages", "bottoms", "places")
        if len(text) <= _LONGEST_KEPT_VARIABLE:
            self._variables[text] = variable
        return variable

    def _share(self, struct: Struct, *names: str) -> None:
        """Only for a struct that was just decoded, which nobody else has seen."""
        share = self._parts.setdefault
        for name in names:
            part = getattr(struct, name)
            force_setattr(struct, name, share(part, part))
