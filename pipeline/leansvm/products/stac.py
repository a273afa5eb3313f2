"""STAC: searching a catalogue, and describing an Item as a product."""

import json
import logging
import pkgutil
import re
import warnings
from dataclasses import dataclass, replace
from datetime import datetime
from importlib.util import find_spec
from typing import Any

lazy import pystac
lazy import pystac_client.exceptions
lazy import pystac_client.stac_api_io
lazy import requests
lazy import urllib3

from leansvm.config.options import StacOptions, to_tuple
from leansvm.errors import InputError, ReadError, redact_credentials
from leansvm.products import hls, landsat, sentinel2
from leansvm.products.product import Asset, BandMetadata, OffsetCheck, Product, QualityFile
from leansvm.products.sensors import (
    FMASK,
    MSI,
    OLI,
    QA_PIXEL,
    SCL,
    TM,
    Sensor,
    find_by_pattern,
    parse_sensor,
    parse_tile,
)
from leansvm.raster.dates import DateRange, find_date
from leansvm.storage.files import read_bytes
from leansvm.storage.filesystem import create_http_session, get_send_options
from leansvm.storage.paths import Location
lazy from leansvm.storage import environment

logger = logging.getLogger(__name__)

type Item = dict[str, Any]

_PAGE_SIZE = 100  # every common server allows this many Items in a response
_MAX_ERROR_LENGTH = 300
_ASSET_KEY = re.compile(r"(?P<band>.+?)(?:_(?P<metres>\d+)m)?(?:\.tiff?|\.jp2)?")
_EARTH_SEARCH_TOKENS = {"rededge1": "b05", "rededge2": "b06", "rededge3": "b07"}
_PLATFORM_PATTERNS = {r"sentinel.?2": MSI, r"landsat.?[89]": OLI, r"landsat.?[457]": TM}
_MASK_RULES = {"scl": SCL, "qa_pixel": QA_PIXEL, "fmask": FMASK}
_IGNORED_ROLES = {"thumbnail", "overview", "visual", "metadata", "cloud", "data-mask", "qa"}
_PROCESSING_TIME_KEYS = "s2:generation_time", "processing:datetime", "created"
_OFFSET_START = datetime(2022, 1, 25)  # when Sentinel-2's baseline 04.00 began
_SENTINEL_2_UNITS, _LANDSAT_UNITS = (1e-4, -0.1), (2.75e-5, -0.2)  # default scale and offset


def read_items(location: Location) -> list[Item]:
    """Return the Items in the file at `location`: an Item, an ItemCollection or a list."""
    content = read_bytes(location)
    try:
        data = json.loads(content)
    except ValueError as error:
        raise InputError(f"cannot read {location} as a STAC Item: {error}") from None
    items = data.get("features", [data]) if isinstance(data, dict) else data
    if isinstance(items, list) and all(
        isinstance(item, dict) and "assets" in item for item in items
    ):
        return items
    raise InputError(f"{location} is neither a raster nor a STAC Item or ItemCollection")


def search_items(
    search: StacOptions, *, bounds: list[float] | None, date_range: DateRange | None
) -> list[Item]:
    """Return the Items of `search`, from every page, within `bounds` and `date_range`."""
    if not find_spec("pystac_client"):
        raise InputError("stac needs pystac-client; install leansvm with the extra [stac]")
    if not (bounds or date_range or search.query):
        raise InputError("stac needs an aoi or dates, or it would list the whole catalogue")
    timeout = environment.CONNECT_TIMEOUT, environment.READ_TIMEOUT
    errors = pystac_client.exceptions.APIError, pystac.STACError, pystac.STACTypeError
    try:
        stac_io = pystac_client.stac_api_io.StacApiIO()
        stac_io.session = _create_search_session(search.url)
        with warnings.catch_warnings(action="ignore"):  # about unlisted conformance classes
            results = pystac_client.Client.open(
                search.url, stac_io=stac_io, timeout=timeout
            ).search(
                collections=list(to_tuple(search.collections)) or None,
                datetime=str(date_range) if date_range else None,
                bbox=bounds,
                query=search.query or None,
                limit=_PAGE_SIZE,
            )
            items = {item["id"]: item for item in results.items_as_dicts()}
    except InputError:
        raise
    except (*errors, OSError, ValueError, KeyError, Warning) as error:
        reason = str(error)[:_MAX_ERROR_LENGTH]
        raise ReadError(f"cannot search the catalogue {search.url}: {reason}") from None
    logger.info("found %d Items in %s", len(items), Location.parse(search.url))
    return list(items.values())


def describe_item(
    item: Item, base_directory: Location, *, sign_function: str | None = None
) -> Product:
    """Return `item` as a product, with its relative links resolved from `base_directory`.

    `sign_function` is the dotted name of a function that signs a pystac Item.
    """
    try:
        return _ItemParser(item, base_directory, sign_function).build_product()
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"the STAC Item {item.get('id')} is malformed: {error!r}") from None


def _create_search_session(url: str) -> requests.Session:
    """Return a session for `url` with the credentials, proxies, TLS and retries of storage."""
    session, policy = create_http_session(url), environment.get_retry_policy()
    session.headers["Accept-Encoding"] = requests.utils.DEFAULT_ACCEPT_ENCODING
    send_options = get_send_options(session, url)

    class Adapter(requests.adapters.HTTPAdapter):
        """Overrides the proxies and the TLS verification that pystac-client passes."""

        def send(self, request: requests.PreparedRequest, *args: Any, **kwargs: Any) -> Any:
            return super().send(request, *args, **{**kwargs, **send_options})

    retry = urllib3.Retry(
        policy.retry_count,
        backoff_factor=policy.initial_delay * policy.multiplier,
        backoff_max=policy.max_delay,
        status_forcelist=environment.RETRYABLE_STATUSES,
        allowed_methods=None,  # a search is a POST, but has no side effects
    )
    for scheme in ("http://", "https://"):
        session.mount(scheme, Adapter(max_retries=retry))
    return session


@dataclass(frozen=True)
class _AssetSigner:
    """Returns the URL of the asset `key` of `item`, signed by the user's `function_name`."""

    function_name: str
    item: Item
    key: str

    def __call__(self) -> str:
        item = pystac.Item.from_dict(self.item)
        try:
            signed = pkgutil.resolve_name(self.function_name)(item) or item  # some sign in place
        except Exception as error:  # the function is the user's, and may raise anything
            raise InputError(
                f"stac.sign {self.function_name} failed on {item.id}: {error}"
            ) from None
        return str(signed.assets[self.key].href)


class _ItemParser:
    """Interprets one Item by the conventions of the common catalogues."""

    def __init__(self, item: Item, base_directory: Location, sign_function: str | None) -> None:
        self._item, self._base_directory, self._sign_function = item, base_directory, sign_function
        self._properties, self._id = item["properties"], str(item["id"])
        self._date = find_date(
            self._properties.get("datetime") or self._properties.get("start_datetime")
        )
        coarsest_first = sorted(item["assets"], key=lambda key: -_parse_asset_key(key)[1])
        self._keys_by_band = {_parse_asset_key(key)[0]: key for key in coarsest_first}

    def build_product(self) -> Product:
        """Return the Item as a known sensor's product, or else as it describes itself."""
        properties, sensor = self._properties, self._find_sensor()
        assets = self._list_sensor_assets(sensor) if sensor else []
        if not assets:
            sensor, assets = None, self._list_raster_assets()
        if not assets:
            raise InputError(f"the STAC Item {self._id} has no raster assets")
        quality_files = [
            QualityFile(self._locate_asset(key), rule)
            for band, rule in _MASK_RULES.items()
            if (key := self._keys_by_band.get(band))
        ]
        lacks_mask = sensor and not quality_files
        if sensor and (key := self._keys_by_band.get("qa_radsat")):
            quality_files.append(landsat.describe_saturation_file(self._locate_asset(key), sensor))
        locations = [asset.location for asset in assets] + [file.location for file in quality_files]
        tile = self._find_tile()
        return Product(
            name=self._id,
            sensor=sensor.name if sensor else None,
            date=self._date,
            tile=tile,
            acquisition=f"{properties.get('platform')} {tile} {self._date}" if tile else self._id,
            part=self._find_part(),
            baseline=self._find_baseline() or "",
            processing_order=f"{[properties.get(key) for key in _PROCESSING_TIME_KEYS]} {self._id}",
            assets=tuple(assets),
            quality_files=tuple(quality_files),
            files=tuple(location for location in locations if not location.is_remote),
            identity=[
                self._id,
                str(self._date),
                properties.get("updated"),
                [str(location) for location in locations],
                [[band.scale, band.offset] for asset in assets for band in asset.bands],
            ],
            absent_mask="SCL, QA_PIXEL or Fmask" if lacks_mask else None,
            offset_check=self._plan_offset_check(assets) if sensor is MSI else None,
        )

    def _find_sensor(self) -> Sensor | None:
        keys = "platform", "eo:platform", "constellation"
        platform = " ".join(str(self._properties.get(key)) for key in keys)
        return parse_sensor(self._id) or find_by_pattern(_PLATFORM_PATTERNS, platform.lower())

    def _find_tile(self) -> str | None:
        properties = self._properties
        code = properties.get("s2:mgrs_tile")
        if code := code or re.sub(r"^\w+-", "", properties.get("grid:code") or ""):
            return parse_tile(f"T{code}") or str(code)
        if "landsat:wrs_path" in properties:
            return f"{properties['landsat:wrs_path']:0>3}{properties['landsat:wrs_row']:0>3}"
        return parse_tile(self._id)

    def _find_part(self) -> str:
        """A Sentinel-2 tile that two datastrips share comes as two Items, each half empty."""
        properties = self._properties
        datastrip = properties.get("s2:datastrip_id") or properties.get("eopf:datastrip_id") or ""
        if start_time := re.search(r"_S(\d{8}T\d{6})", datastrip):
            return start_time[1]
        return self._id if parse_sensor(self._id) is MSI else ""

    def _find_baseline(self) -> str | None:
        """Return the processing baseline, such as `04.00`, from a property or a product's name."""
        properties = self._properties
        version = properties.get("s2:processing_baseline") or properties.get("processing:version")
        if re.fullmatch(r"\d+\.\d+", str(version)):
            return f"{float(version):05.2f}"
        names = [self._id, *map(properties.get, ("s2:product_uri", "sentinel:product_id"))]
        match = re.search(r"_N(\d\d)(\d\d)_", str(names))
        return ".".join(match.groups()) if match else None

    def _has_offset(self) -> bool:
        if baseline := self._find_baseline():
            return baseline >= "04.00"
        return bool(self._date and self._date >= _OFFSET_START)

    def _locate_asset(self, key: str) -> Location:
        asset = self._item["assets"][key]
        location = self._base_directory.resolve_link(asset["href"])
        if not self._sign_function:
            return location
        single_asset_item = self._item | {"assets": {key: asset | {"href": location.text}}}
        return replace(location, signer=_AssetSigner(self._sign_function, single_asset_item, key))

    def _list_sensor_assets(self, sensor: Sensor) -> list[Asset]:
        """Return the assets that are bands of `sensor`, with any scale that they declare."""
        keys = {
            sensor.get_common_name(band) or band: key for band, key in self._keys_by_band.items()
        }
        assets = []
        for token, name in sensor.all_bands.items():
            if key := keys.get(name):
                band, declared = self._get_defaults(sensor, name, token), self._parse_bands(key)[0]
                if declared.scale is not None:
                    offset = band.offset if declared.offset is None else declared.offset
                    band = replace(band, scale=declared.scale, offset=offset)
                is_default = token in sensor.default_bands
                assets.append(Asset(self._locate_asset(key), (band,), is_default=is_default))
        return assets

    def _get_defaults(self, sensor: Sensor, name: str, token: str) -> BandMetadata:
        """Return a band's metadata for a catalogue that declares none."""
        if self._id.startswith("HLS"):
            return hls.describe_band(name, token)
        if sensor is MSI:
            scale, offset = _SENTINEL_2_UNITS
            # A product, not a conditional: fingerprints contain its −0.0.
            return BandMetadata(name, token, scale, offset * self._has_offset(), sentinel2.NODATA)
        if "_L1" in self._id or name.startswith("lwir"):
            return BandMetadata(name, token)
        return BandMetadata(name, token, *_LANDSAT_UNITS, (0,))

    def _list_raster_assets(self) -> list[Asset]:
        """Return every asset that is a raster of measurements."""
        assets = []
        for key, asset in self._item["assets"].items():
            media_type = asset.get("type") or redact_credentials(asset["href"])[-5:]
            if (
                re.search(r"tif|jp2|vrt", media_type, re.IGNORECASE)
                and _IGNORED_ROLES.isdisjoint(asset.get("roles", ()))
                and _parse_asset_key(key)[0] not in _MASK_RULES
            ):
                assets.append(Asset(self._locate_asset(key), self._parse_bands(key)))
        return assets

    def _parse_bands(self, key: str) -> tuple[BandMetadata, ...]:
        """Return what the asset `key` declares about its bands, in STAC 1.0 or 1.1."""
        asset = self._item["assets"][key]
        band_lists = [asset.get(name) or [] for name in ("eo:bands", "raster:bands", "bands")]
        band_count, bands = max(1, *map(len, band_lists)), []
        for index in range(band_count):
            entries = [band_list[index] for band_list in band_lists if index < len(band_list)]
            fields = {
                name.rpartition(":")[2]: value
                for entry in (asset, *entries)
                if isinstance(entry, dict)
                for name, value in entry.items()
            }
            token, nodata = fields.get("name"), fields.get("nodata")
            bands.append(
                BandMetadata(
                    fields.get("common_name") or token or (key if band_count == 1 else None),
                    token,
                    fields.get("scale"),
                    fields.get("offset"),
                    () if nodata is None else (float(nodata),),
                )
            )
        return tuple(bands)

    def _plan_offset_check(self, assets: list[Asset]) -> OffsetCheck | None:
        """Earth Search removes the offset from some images, and does not reliably say which."""
        red = next((asset for asset in assets if asset.bands[0].name == "red"), assets[0])
        is_removed = self._properties.get("earthsearch:boa_offset_applied")
        keys = self._keys_by_band.values()
        is_declared = any(band.offset for key in keys for band in self._parse_bands(key))
        is_guessed = not (is_declared or self._find_baseline())
        if red.bands[0].offset and (is_removed is not None or is_guessed):
            return OffsetCheck(red.location, None if is_removed is None else not is_removed)
        return None


def _parse_asset_key(key: str) -> tuple[str, int]:
    """Return the lower-case band name in an asset's `key`, and its resolution in metres or 0."""
    match = _ASSET_KEY.fullmatch(key.lower())
    assert match is not None
    return _EARTH_SEARCH_TOKENS.get(match["band"], match["band"]), int(match["metres"] or 0)
