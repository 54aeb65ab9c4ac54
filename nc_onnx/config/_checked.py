"""The base class that checks a config's fields, any of which may list alternatives."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, Self

from nc_onnx.config._fields import coerce, field_types, fields_of, is_search_space, to_plain
from nc_onnx.errors import ConfigError


class CheckedFields:
    """Converts a dataclass's values to their annotated types, and validates every alternative."""

    #: Fields that hold live objects, which the dict and JSON forms leave out.
    transient_fields: ClassVar[tuple[str, ...]] = ()

    def __post_init__(self) -> None:
        self._coerce_fields()
        # A hand-written __init__ calls ours before it sets its own attributes, then `_post_init`.
        cls: type = type(self)
        if fields_of(self).keys() == field_types(cls).keys():
            for variant in self._variants():
                variant.validate()

    def _post_init(self) -> None:
        """Check the fields. A hand-written `__init__`, as in Neural Compressor, ends with this."""
        self.__post_init__()

    def _coerce_fields(self) -> None:
        for name, hint in fields_of(self).items():
            if name in self.transient_fields or hint is Any:
                continue
            value = getattr(self, name)
            try:
                if not is_search_space(value, hint):
                    setattr(self, name, coerce(value, hint))
                elif value:
                    setattr(self, name, [coerce(item, hint) for item in value])
                else:
                    raise ConfigError("the list of alternatives is empty.")
            except ConfigError as error:
                raise ConfigError(f"{type(self).__name__}.{name}: {error}") from None

    def validate(self) -> None:
        """Raise ConfigError for values that the types allow but the algorithm does not."""

    def require(self, condition: bool, name: str, expected: str) -> None:
        """Raise ConfigError unless a field is valid. This is for use in `validate`.

        Args:
            condition: Whether the field's value is valid.
            name: The field's name.
            expected: Completes the sentence "The field must be ...".
        """
        if not condition:
            found = to_plain(getattr(self, name))
            raise ConfigError(f"{type(self).__name__}.{name} must be {expected}, not {found!r}.")

    def _copy(self) -> Self:
        result = copy.copy(self)
        containers = {k: v for k, v in vars(self).items() if isinstance(v, list | dict)}
        vars(result).update({name: copy.copy(value) for name, value in containers.items()})
        return result

    def _search_space(self) -> dict[str, list[Any]]:
        return {
            name: getattr(self, name)
            for name, hint in fields_of(self).items()
            if name not in self.transient_fields and is_search_space(getattr(self, name), hint)
        }

    def _variants(self, fixed: Mapping[str, Any] | None = None) -> Iterator[Self]:
        """Yield a copy for each combination of alternatives, with the `fixed` fields as given."""
        space = self._search_space() | {name: [value] for name, value in (fixed or {}).items()}
        for values in itertools.product(*space.values()):
            variant = self._copy()
            vars(variant).update(zip(space, values, strict=True))
            yield variant
