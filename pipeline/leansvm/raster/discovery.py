"""Finding the images in files, directories, archives, globs and catalogues, and resolving them.

Nothing here opens a raster, so a scheduled run with nothing to do stays fast.
"""

import logging
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple

from leansvm.concurrency import map_concurrently
from leansvm.config.options import ReadOptions, SceneOptions, StacOptions, to_tuple
from leansvm.errors import InputError, format_list
from leansvm.products.sensors import parse_date, parse_sensor, parse_tile
from leansvm.raster.dates import DateRange, find_date, remove_date
from leansvm.storage.files import (
    DeclaredVersion,
    ResolvedFile,
    ResolvedInput,
    exists,
    expand_glob,
    is_directory,
    is_glob,
    is_sidecar,
    map_locations,
    resolve_file,
)
from leansvm.storage.paths import Location
lazy from leansvm.products import hls, landsat, sentinel2, stac
lazy from leansvm.products.product import Directory, Product
lazy from leansvm.raster.planning.extent import compute_geographic_bounds

logger = logging.getLogger(__name__)

_RASTER_SUFFIXES = {".tif", ".tiff", ".gtif", ".jp2", ".img", ".vrt", ".bsq", ".bil", ".bip"}
_STAC_SUFFIXES = ".json", ".geojson"
_PARTIAL_SUFFIXES = ".part", ".partial", ".crdownload", ".download", ".incomplete", ".tmp"
_CHECKSUM_SUFFIXES = ".md5", ".sha1", ".sha256", ".sha512"
_STORE_MARKERS = ".zgroup", ".zarray", "zarr.json", "hdr.adf"  # such a directory is one raster
_METADATA_NAME = re.compile(r"MTD_MSIL\w+\.xml|manifest\.safe|.*_L2S[PR]_.*_MTL\.(xml|txt|json)")
_PACKAGE_SUFFIX = re.compile(r"(\.SAFE)?(\.zip|\.tar|\.tar\.gz|\.tgz)?$", re.IGNORECASE)

type _OptionalProduct = Product | None  # a dataclass would resolve the lazy import itself


@dataclass(frozen=True)
class Image:
    """A raster file, a directory of band files, or a product.

    Attributes:
        location: The file, directory, archive or catalogue in which it was found.
        rasters: The raster files directly at `location`.
        name: The value of `{name}` in an output's template.
        product: Its description, if it is a product.
        is_implicit: Whether a glob or a directory included it, and the user did not name it.
        archive: The remote archive that contains it, as resolved for listing.
    """

    location: Location
    rasters: tuple[Location, ...]
    name: str
    product: _OptionalProduct = None
    is_implicit: bool = False
    archive: ResolvedFile | None = None

    def __str__(self) -> str:
        if self.product and not self.location.name.startswith(self.name):
            return f"{self.name} in {self.location}"
        return str(self.location)

    @property
    def is_directory(self) -> bool:
        """Whether it is anything but a single raster file."""
        return self.rasters != (self.location,)

    @property
    def date(self) -> datetime | None:
        """The acquisition time, from its product or its name."""
        return self.product.date if self.product else parse_date(self.location.name)

    @property
    def has_single_date(self) -> bool:
        """Whether `date` applies to every band. A name with two dates may be a time series'."""
        if self.product or parse_sensor(self.location.name):
            return bool(self.date)
        has_second_date = find_date(remove_date(self.location.name))
        return bool(self.date) and not self.is_directory and not has_second_date

    @property
    def tile(self) -> str | None:
        """The Sentinel-2 tile or the Landsat path and row, from its product or its name."""
        return self.product.tile if self.product else parse_tile(self.location.name)

    @property
    def files(self) -> tuple[Location, ...]:
        """The files whose versions determine the image's."""
        return self.rasters or (self.product.locations if self.product else ())

    @property
    def is_remote(self) -> bool:
        """Whether any of its rasters or assets is remote."""
        assets = self.product.assets if self.product else ()
        locations = *self.rasters, *(asset.location for asset in assets)
        return any(location.is_remote for location in locations)


class RejectedInput(NamedTuple):
    """The input called `name`, which `error` makes unusable. A job continues with its others."""

    name: str
    error: InputError


@dataclass(frozen=True)
class SceneInput(ResolvedInput):
    """The resolved files of one scene, and the role of each.

    Attributes:
        images: The scene's images.
        extra: Further files that are not bands, such as the labels.
        masks: The user's mask files.
    """

    images: tuple[Image, ...]
    extra: tuple[ResolvedFile, ...]
    masks: tuple[ResolvedFile, ...]


def resolve_scene_input(
    images: Sequence[Image], options: ReadOptions, *, extra: Sequence[Location] = ()
) -> SceneInput:
    """Resolve the files of `images`, then `extra`, then the masks and the aoi file of `options`.

    Fingerprints depend on that order. No remote file is requested twice, even if discovery has
    already resolved it, or if it has two roles.
    """
    masks = find_masks(options)
    aoi = [Location.parse(options.aoi)] if isinstance(options.aoi, str) else []
    other_locations = [*extra, *masks, *aoi]
    product_files, plain_files = _resolve_locations(images, other_locations)
    parts: list[ResolvedFile | DeclaredVersion] = []
    for image in images:
        files = product_files if image.product else plain_files
        parts += [files[location] for location in image.files]
        if image.product and image.product.identity:
            parts.append(DeclaredVersion(image.product.identity))
    return SceneInput(
        (*parts, *(plain_files[location] for location in other_locations)),
        tuple(images),
        extra=tuple(plain_files[location] for location in extra),
        masks=tuple(plain_files[location] for location in masks),
    )


def find_images(
    names: Iterable[str | Location], options: ReadOptions, *, search: StacOptions | None = None
) -> list[Image]:
    """Return the images that `names` and `search` give within `options.dates`.

    They form one scene, so the first unusable input raises its error.
    """
    patterns = [Location.parse(name) for name in names]
    locations = [match for pattern in patterns for match in _require_matches(pattern)]
    results = [result for group in map_locations(discover_images, locations) for result in group]
    if search:
        results += discover_catalogue_images(search, options)
    images = []
    for result in results:
        if isinstance(result, RejectedInput):
            raise result.error
        if is_in_dates(result, options):
            images.append(replace(result, is_implicit=result.location not in patterns))
    if not images:
        source_name = f"the catalogue {search.url}" if search else format_list(patterns)
        within_dates = f" within dates {options.dates}" if options.dates else ""
        raise InputError(f"{source_name} contains no image{within_dates}")
    logger.info("using %d of the %d images found", len(images), len(results))
    return drop_superseded(images)


def find_training_images(options: SceneOptions) -> tuple[Image, ...]:
    """Return the images of a training scene. `options.image` overrides an inherited search."""
    search = None if options.image else options.stac
    return tuple(find_images(options.images, options, search=search))


def find_masks(options: ReadOptions) -> list[Location]:
    """Return the files of `options.mask`, with directories and globs expanded."""
    if options.mask is None or options.mask == "none":
        return []
    masks: list[Location] = []
    for name in to_tuple(options.mask):
        for match in _require_matches(Location.parse(name)):
            rasters = _list_rasters(Directory(match)) if _is_listable(match) else (match,)
            if not rasters:
                raise InputError(f"the mask directory {match} contains no raster files")
            masks += rasters
    return masks


def discover_images(
    location: Location, *, archive: ResolvedFile | None = None
) -> list[Image | RejectedInput]:
    """Return the image at `location`, or the products and dated directories in it.

    `archive` is the resolved archive that contains `location`, if the caller has it.
    """
    try:
        return _inspect_location(location, archive)
    except InputError as error:
        logger.info("rejected %s: %s", location, error)
        return [RejectedInput(str(location), error)]


def discover_catalogue_images(
    search: StacOptions, options: ReadOptions
) -> list[Image | RejectedInput]:
    """Return the Items that `search` finds within the `aoi` and `dates` of `options`."""
    items = stac.search_items(
        search,
        bounds=None if options.aoi is None else compute_geographic_bounds(options),
        date_range=DateRange.parse(options.dates) if options.dates else None,
    )
    items.sort(key=lambda item: str(item["id"]))
    url = Location.parse(search.url)
    return _describe_items(items, url, url, sign_function=search.sign)


def expand_pattern(pattern: Location) -> list[Location]:
    """Return the matches of a glob without sidecars and checksums, or a plain `pattern` itself."""
    if not is_glob(pattern):
        return [pattern]
    matches = expand_glob(pattern)
    return [
        match for match in matches if not (is_sidecar(match) or match.suffix in _CHECKSUM_SUFFIXES)
    ]


def is_in_dates(image: Image, options: ReadOptions) -> bool:
    """Return whether `image` may lie within `options.dates`. Planning checks each band again."""
    date = image.date if image.has_single_date else None
    return not (options.dates and date) or date in DateRange.parse(options.dates)


def drop_superseded(images: Sequence[Image]) -> list[Image]:
    """Return `images` without the products that were reprocessed.

    A product is superseded by a later baseline of its acquisition, or a later copy of its part.
    """
    latest_baselines: dict[str, str] = {}
    latest_copies: dict[tuple[str, str, str], Image] = {}
    products = [(image.product, image) for image in images if image.product]
    for product, image in sorted(products, key=lambda pair: pair[0].processing_order):
        baseline = max(product.baseline, latest_baselines.get(product.acquisition, ""))
        latest_baselines[product.acquisition] = baseline
        latest_copies[product.acquisition, product.baseline, product.part] = image

    def is_current(image: Image) -> bool:
        if not (product := image.product):
            return True
        key = product.acquisition, latest_baselines[product.acquisition], product.part
        if is_superseded := image is not latest_copies.get(key):
            logger.info("skipping %s, which was reprocessed", image)
        return not is_superseded

    return list(filter(is_current, images))


def _resolve_locations(
    images: Sequence[Image], other_locations: Sequence[Location]
) -> tuple[dict[Location, ResolvedFile], dict[Location, ResolvedFile]]:
    """Resolve the products' files, which have no remote sidecars, and all other files."""
    archives = {image.archive.location: image.archive for image in images if image.archive}
    # Local files are resolved again: that is cheap, and discovery may have been long ago.
    discovered = {
        file.location: file
        for image in images
        for file in (image.product.resolved_files if image.product else ())
        if file.location.is_remote
    }

    def resolve_request(request: tuple[Location, bool]) -> ResolvedFile:
        location, in_product = request
        archive = archives.get(location.container)
        if not in_product:
            return resolve_file(location, archive=archive)
        return discovered.get(location) or resolve_file(
            location, sidecar_patterns=(), archive=archive
        )

    requests = dict.fromkeys(
        [(location, bool(image.product)) for image in images for location in image.files]
        + [(location, False) for location in other_locations]
    )
    map_function = map_concurrently if any(location.is_remote for location, _ in requests) else map
    product_files: dict[Location, ResolvedFile] = {}
    plain_files: dict[Location, ResolvedFile] = {}
    files = map_function(resolve_request, requests)
    for (location, in_product), file in zip(requests, files, strict=True):
        (product_files if in_product else plain_files)[location] = file
    return product_files, plain_files


def _require_matches(pattern: Location) -> list[Location]:
    if matches := expand_pattern(pattern):
        return matches
    raise InputError(f"{pattern} does not exist, and as a pattern it matches nothing")


def _inspect_location(
    location: Location, archive: ResolvedFile | None
) -> list[Image | RejectedInput]:
    """Do the work of `discover_images`, and raise if `location` itself is unusable."""
    if location.suffix in _PARTIAL_SUFFIXES:
        raise InputError(f"{location} is still being downloaded")
    if _METADATA_NAME.fullmatch(location.name) and not location.subdataset:
        location = location.parent
    if location.suffix in _STAC_SUFFIXES:
        return _describe_items(stac.read_items(location), location, location.parent)
    if location.is_remote and not archive and (location.is_archive or location.member is not None):
        archive = resolve_file(location.container, sidecar_patterns=())
    if location.is_archive:
        directory = Directory(location.archive_root, archive=archive)
    elif _is_listable(location, archive) or _is_remote_product(location):
        directory = Directory(location, archive=archive)
    else:
        return [Image(location, (location,), location.stem, archive=archive)]
    if results := _inspect_directory(location, directory):
        return results
    names = [child.name for child, is_subdirectory in directory.children.items() if is_subdirectory]
    remedy = f"; give one of its subfolders: {format_list(names)}" if names else ""
    raise InputError(f"{location} contains no raster files and no product{remedy}")


def _describe_items(
    items: Sequence[stac.Item],
    source: Location,
    base_directory: Location,
    *,
    sign_function: str | None = None,
) -> list[Image | RejectedInput]:
    """Return an image for each of the STAC `items` in `source`."""
    results: list[Image | RejectedInput] = []
    for item in items:
        try:
            product = stac.describe_item(item, base_directory, sign_function=sign_function)
            results.append(Image(source, (), product.name, product))
        except InputError as error:
            logger.info("rejected an Item in %s: %s", source, error)
            results.append(RejectedInput(f"{item.get('id')} in {source}", error))
    return results


def _inspect_directory(location: Location, directory: Directory) -> list[Image | RejectedInput]:
    """Return the images in `directory`, which is `location` or lies in that archive."""
    rasters, archive = _list_rasters(directory), directory.archive
    name = _PACKAGE_SUFFIX.sub("", location.name)
    products = [
        *sentinel2.find_products(directory),
        *landsat.find_products(directory),
        *hls.find_products(directory),
    ]
    if len(products) == 1:
        return [Image(location, rasters, name, products[0], archive=archive)]
    if location.is_archive and list(directory.children.values()) == [True]:
        (subdirectory,) = directory.children
        return _inspect_directory(location, Directory(subdirectory, archive=archive))
    results = [
        *(Image(location, (), product.name, product) for product in products),
        *_discover_packages(directory, has_rasters=bool(rasters)),
    ]
    if not results:
        return [Image(location, rasters, name, archive=archive)] if rasters else []
    product_names = tuple(product.name for product in products)
    return results + [
        Image(raster, (raster,), raster.stem, archive=archive)
        for raster in rasters
        if not raster.name.startswith(product_names)  # such as a DEM
    ]


def _discover_packages(directory: Directory, *, has_rasters: bool) -> list[Image | RejectedInput]:
    """Return the subdirectories and archives of `directory` that are products, or are dated."""
    packages = [
        child
        for child, is_subdirectory in directory.children.items()
        if is_subdirectory or child.is_archive or child.suffix in _PARTIAL_SUFFIXES
    ]
    if has_rasters and not any(map(_match_product_name, packages)):
        return []  # a directory of band files, whose subdirectories are no part of it
    results: list[Image | RejectedInput] = []
    for package in packages:
        if _match_product_name(package) or parse_date(package.name):
            results += discover_images(package, archive=directory.archive)
        elif _may_be_renamed_product(package, directory.archive):
            candidates = discover_images(package, archive=directory.archive)
            results += [image for image in candidates if isinstance(image, Image) and image.product]
    return results


def _may_be_renamed_product(package: Location, archive: ResolvedFile | None) -> bool:
    """Search one level only, so that a large tree or a cycle of links costs nothing."""
    if package.is_archive or not _is_listable(package, archive):
        return package.is_archive
    names = Directory(package, archive=archive).names
    return any(_METADATA_NAME.fullmatch(name) or name.endswith(".Fmask.tif") for name in names)


def _list_rasters(directory: Directory) -> tuple[Location, ...]:
    files = (child for child, is_subdirectory in directory.children.items() if not is_subdirectory)
    return tuple(file for file in files if file.suffix in _RASTER_SUFFIXES)


def _is_listable(location: Location, archive: ResolvedFile | None = None) -> bool:
    """Return whether `location` is a directory of inputs. A raster's name costs no request."""
    if location.suffix == ".zarr" or (location.is_remote and location.suffix in _RASTER_SUFFIXES):
        return False
    markers = (location / name for name in _STORE_MARKERS) if location.path else ()
    return is_directory(location, archive=archive) and not any(map(exists, markers))


def _is_remote_product(location: Location) -> bool:
    """Return whether `location` is a product's URL. On an HTTP server, only its name tells."""
    if not location.is_remote or location.suffix in _RASTER_SUFFIXES:
        return False
    return location.name in _match_product_name(location)


def _match_product_name(location: Location) -> list[str]:
    """Return the product names with which the name of `location` starts."""
    patterns = sentinel2.PRODUCT_NAME, landsat.PRODUCT_NAME, hls.PRODUCT_NAME
    return [match[0] for pattern in patterns if (match := pattern.match(location.name))]
