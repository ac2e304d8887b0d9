"""What a column's name suggests to the `locations` gate. The column's values decide."""

import re
from dataclasses import dataclass
from functools import lru_cache


def _any_of(words: str) -> frozenset[str]:
    return frozenset(words.split())


_NORTH = _any_of("lat lats latitude latitudes")
_EAST = _any_of("lon lons lng longitude longitudes")
_UNITS = _any_of("dms dec decimal dd deg degrees")
_GRID = _any_of("easting eastings northing northings utm utme utmn utmx utmy")
_PLANE = {
    "x": _any_of("x xcoord coordx pointx xpos posx"),
    "y": _any_of("y ycoord coordy pointy ypos posy"),
    "e": _any_of("e east"),
    "n": _any_of("n north"),
}
# These turn a name such as `lat_accuracy` or `utm_source` into a remark about a coordinate.
_REMARKS = _any_of(
    "accuracy acc precision error err uncertainty resolution tolerance std sd stddev sigma variance delta "
    "diff offset span band bin method quality flag datum units count medium campaign term content id"
)
# What a large number is, when it is no coordinate.
_AMOUNTS = _any_of(
    "id ids key code no num number serial ref fips geoid zip zipcode phone date time timestamp yearmonth "
    "count rows records total sum usd dollars eur amount cost price income revenue sales budget spending "
    "damage loss population pop people households area acres hectares sqft sqm aland awater bushels tons "
    "tonnes kg gallons litres liters cfs volume bytes seconds kwh"
)
_SURVEY = {
    "township": _any_of("township twp twn town twnshp tnshp t"),
    "range": _any_of("range rng rge r"),
    "section": _any_of("section sec sect sctn s"),
}


@dataclass(frozen=True)
class Hint:
    """`degrees` is "north" or "east", and `plane` is "x", "y", "e" or "n". A pair shares its `stem`.

    A name that ends in "long" is `doubtful`: it is a longitude only beside a latitude.
    """

    stem: tuple[str, ...] = ()
    degrees: str | None = None
    doubtful: bool = False
    plane: str | None = None
    grid: bool = False
    code: bool = False
    place: bool = False
    amount: bool = False
    survey: str | None = None


@lru_cache(maxsize=4096)
def hint(name: str) -> Hint:
    words = re.findall(r"[a-z]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    has = frozenset(words)
    amount = bool(has & _AMOUNTS)
    # `source_lat` is a position, and `lat_source` says where one came from.
    if has & _REMARKS or (has & {"zone"} and not has & {"easting", "northing"}) or words[-1:] == ["source"]:
        return Hint(amount=amount)
    degrees = "north" if has & _NORTH else "east" if has & _EAST or "long" in has else None
    return Hint(
        stem=tuple(word for word in words if word not in _NORTH | _EAST | {"long"}),
        degrees=degrees,
        doubtful=degrees == "east" and not has & (_EAST | _UNITS),
        plane=next((axis for axis, names in _PLANE.items() if has & names), None),
        grid=bool(has & _GRID),
        code=bool(has & {"geohash", "mgrs", "usng"}),
        place=bool(
            re.search(r"coord|position|location|point|centre|center|bbox|lat_?lo?ng?|lon_?lat", name.lower())
        ),
        amount=amount,
        survey=next((part for part, names in _SURVEY.items() if has & names), None),
    )
