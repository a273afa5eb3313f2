"""Dates in file and band names, and the periods into which a composite divides them."""

import re
from bisect import bisect_right
from calendar import monthrange
from dataclasses import dataclass
from datetime import date, datetime, timedelta

from leansvm.errors import InputError

_YEAR = r"(?<!\d)(?P<year>(?:19[7-9]|20[0-9])\d)"  # no satellite image is older than 1970
_TIME = r"(?:[T _](?P<hour>[0-2]\d)[:-]?(?P<minute>[0-5]\d)[:-]?(?P<second>[0-5]\d))?(?!\d)"
_DATE_PATTERNS = (
    re.compile(_YEAR + r"([-_./]?)(?P<month>\d\d)\2(?P<day>\d\d)" + _TIME),
    re.compile(r"(?<!\d)(?P<day>\d\d)\.(?P<month>\d\d)\." + _YEAR + _TIME),
    re.compile(r"(?:(?<=\.)|(?<=\bA)|(?<=_A)|(?<=doy))" + _YEAR + r"(?P<ordinal>\d{3})" + _TIME),
)
_PERIOD_PATTERN = re.compile(r"(?P<count>[1-9]\d{0,3})?\s*(?P<unit>[DWMY])")
_PERIOD_UNITS = {"D": (1, "D"), "W": (7, "D"), "M": (1, "M"), "Y": (12, "M")}


@dataclass(frozen=True)
class DateRange:
    """The days from `first` to `last`, both included."""

    first: date
    last: date

    @classmethod
    def parse(cls, text: str) -> DateRange:
        """Parse `text`, the value of the option `dates`."""
        ends = [split_date(end.strip()) for end in text.split("/")]
        days = [timestamp.date() for timestamp, rest in ends if timestamp and rest in ("", "Z")]
        if len(ends) != 2 or len(days) != 2 or days[0] > days[1]:
            raise InputError(
                f"dates cannot be {text}; expected the first day and the last, such as "
                "2023-01-01/2023-12-31"
            )
        return cls(*days)

    def __contains__(self, timestamp: datetime) -> bool:
        return self.first <= timestamp.date() <= self.last

    def __str__(self) -> str:
        return f"{self.first}/{self.last}"


@dataclass(frozen=True)
class Period:
    """A duration of `count` days (the `unit` D) or calendar months (M)."""

    count: int
    unit: str

    @classmethod
    def parse(cls, text: str) -> Period | None:
        """Parse `text`, the value of the option `composite`. Return None for `all`."""
        if text.strip().lower() == "all":
            return None
        if not (match := _PERIOD_PATTERN.fullmatch(text.strip().upper())):
            raise InputError(
                f"composite cannot be {text}; expected all, or a period such as 16D or 2M"
            )
        factor, unit = _PERIOD_UNITS[match["unit"]]
        return cls(int(match["count"] or 1) * factor, unit)

    def __str__(self) -> str:
        return f"{self.count}{self.unit}"

    def advance_date(self, start: date, period_count: int) -> date:
        """Return the day `period_count` periods after `start`, at most its month's last."""
        if self.unit == "D":
            return start + timedelta(self.count * period_count)
        year, month = divmod(start.year * 12 + start.month - 1 + self.count * period_count, 12)
        return date(year, month + 1, min(start.day, monthrange(year, month + 1)[1]))

    def list_starts(self, date_range: DateRange) -> list[date]:
        """Return the first day of each period in `date_range`; the last may be incomplete."""
        starts = [date_range.first]
        while (start := self.advance_date(date_range.first, len(starts))) <= date_range.last:
            starts.append(start)
        return starts


def split_date(text: str | None) -> tuple[datetime | None, str]:
    """Return the first date in `text`, if any, and `text` without it.

    The formats are 20230601, 2023-06-01, 01.06.2023 and NASA's A2023152, with an optional time.
    """
    text = text or ""
    for match in (match for pattern in _DATE_PATTERNS for match in pattern.finditer(text)):
        if timestamp := _build_timestamp(match):
            return timestamp, (text[: match.start()] + text[match.end() :]).strip(" _-.")
    return None, text


def find_date(text: str | None) -> datetime | None:
    """Return the first date in `text`, if any."""
    return split_date(text)[0]


def remove_date(text: str) -> str:
    """Return `text` without its first date."""
    return split_date(text)[1]


def get_period_index(timestamp: datetime, starts: list[date]) -> int:
    """Return the index of the period that contains `timestamp`, given the periods' `starts`."""
    return bisect_right(starts, timestamp.date()) - 1


def _build_timestamp(match: re.Match[str]) -> datetime | None:
    """Return the time that `match` spells, or None if its digits are not a valid date."""
    fields = {name: int(digits) for name, digits in match.groupdict().items() if digits}
    day_offset = timedelta(fields.pop("ordinal", 1) - 1)
    try:
        timestamp = datetime(**{"month": 1, "day": 1} | fields) + day_offset  # type: ignore[arg-type]
    except ValueError:
        return None
    return timestamp if timestamp.year == fields["year"] else None
