"""What a column's name suggests. It only ever supports what the values show, and drops nothing alone."""

import re

_ID = re.compile(r"(?i:(?:^|[\W_])(?:uu|gu)?id$|^id_)|[a-z]I[Dd]$")
_PEOPLE = "patient|subject|participant|customer|client|user|person"
_PERSON = re.compile(
    rf"(?i)^(?:{_PEOPLE})$|(?:{_PEOPLE}|cust|member|account|household|student|employee|speaker|author|"
    r"session|visitor)[\W_]*(?:id|no|nr|nbr|num|number|code|key|name|#)$|^mrn$"
)
_CALENDAR = re.compile(r"(?i)(?:^|[\W_])(?:year|yr|date|timestamp|ts)(?:$|[\W_])|_at$")
_TIME = re.compile(
    r"(?i)date|time|(?:^|[\W_])(?:ts?|day|week|month|quarter|year|yr|period)(?:$|[\W_])|_at$"
)
_BIRTH = re.compile(r"(?i)birth|born|(^|[\W_])dob($|[\W_])")


def is_named_as_person(name: str) -> bool:
    """Whether it is named as the id of a patient, a customer or the like."""
    return bool(_PERSON.search(name))


def is_named_as_id(name: str) -> bool:
    """Whether it is named as an id of any kind."""
    return bool(_ID.search(name)) or is_named_as_person(name)


def is_named_as_calendar(name: str) -> bool:
    """Whether it is named as a year or a date is, of which new rows may have later ones."""
    return bool(_CALENDAR.search(name))


def is_named_as_time(name: str) -> bool:
    """Whether it is named as a time, a date or a period."""
    return bool(_TIME.search(name))


def is_named_as_birth(name: str) -> bool:
    """Whether it is named as a date of birth."""
    return bool(_BIRTH.search(name))
