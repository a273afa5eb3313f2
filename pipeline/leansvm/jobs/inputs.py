"""From the globs or the search of a `classify` section to requests, each with its own output."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from leansvm.config.options import ClassifySection, to_tuple
from leansvm.errors import InputError, format_list
from leansvm.jobs.classify import ClassificationRequest
from leansvm.output.manifest import (
    Origin,
    Output,
    Owner,
    compute_fingerprint,
    list_intact_files,
    list_outputs,
)
from leansvm.raster.dates import Period
from leansvm.raster.discovery import (
    Image,
    RejectedInput,
    discover_catalogue_images,
    discover_images,
    drop_superseded,
    expand_pattern,
    is_in_dates,
)
from leansvm.storage.files import is_directory, map_locations, resolve_file
from leansvm.storage.paths import Location
from leansvm.table.files import (
    get_table_stem,
    get_table_suffix,
    is_directory_name,
    list_table_files,
)

logger = logging.getLogger(__name__)

_PLACEHOLDER = re.compile(r"\{(\w*)\}")
_PLACEHOLDER_NAMES = "name", "folder", "tile", "date"


class _Table(NamedTuple):
    location: Location
    suffix: str


type _Input = Image | _Table | RejectedInput


def list_requests(
    options: ClassifySection, owner: Owner, *, is_seasonal: bool
) -> tuple[list[ClassificationRequest], list[RejectedInput]]:
    """Return a request for each input that `options` name, and the inputs that are unusable.

    The outputs belong to `owner`, and no two may have one name. Under a composite, which a model
    that `is_seasonal` always takes, the images that share an output are one input.
    """
    _check_section(options)
    inputs: Sequence[_Input] = (
        discover_catalogue_images(options.stac, options) if options.stac else _find_inputs(options)
    )
    rejected = [item for item in inputs if isinstance(item, RejectedInput)]
    images = [item for item in inputs if isinstance(item, Image) and is_in_dates(item, options)]
    tables = [item for item in inputs if isinstance(item, _Table)]
    requests = [_create_table_request(table, options, owner) for table in tables]
    is_composite = bool(options.composite) or is_seasonal
    for name, group in _group_by_output(images, options, rejected, is_composite=is_composite):
        requests.append(_create_scene_request(group, name, options, owner, is_seasonal=is_seasonal))
    _check_distinct_outputs(requests)
    logger.info("Inputs: %d usable, %d rejected", len(requests), len(rejected))
    return requests, rejected


def get_fixed_directory(template: str) -> Location:
    """Return the deepest directory of `template` that has no placeholder."""
    directory = Location.parse(template).parent
    while _PLACEHOLDER.search(directory.address):
        directory = directory.parent
    return directory


def _check_section(options: ClassifySection) -> None:
    if bool(options.inputs) == bool(options.stac):
        raise InputError("classify needs either inputs (files, directories, globs or URLs) or stac")
    for key in ("output", "mask"):
        names = set(_PLACEHOLDER.findall(str(getattr(options, key))))
        if unknown_names := names - set(_PLACEHOLDER_NAMES):
            expected = ", ".join(f"{{{name}}}" for name in _PLACEHOLDER_NAMES)
            raise InputError(f"classify.{key} takes {expected}, not {{{min(unknown_names)}}}")


def _find_inputs(options: ClassifySection) -> list[_Input]:
    """Return what `options.inputs` match, less any masks and earlier outputs among them."""
    patterns = dict.fromkeys(map(Location.parse, to_tuple(options.inputs)))
    matches = dict.fromkeys(match for pattern in patterns for match in expand_pattern(pattern))
    earlier_outputs = _list_earlier_outputs({match.parent for match in matches}, options.output)
    locations = [match for match in matches if match in patterns or match not in earlier_outputs]
    inputs = [item for items in map_locations(_identify_input, locations) for item in items]
    images = [item for item in inputs if isinstance(item, Image)]
    masks = {Location.parse(mask) for image in images for mask in _list_masks([image], options)}
    masks -= set(patterns)
    return [item for item in inputs if not (isinstance(item, Image) and item.location in masks)]


def _identify_input(location: Location) -> Sequence[_Input]:
    """Return the images or the table at `location`. A directory with an image is no table."""
    if suffix := get_table_suffix(location):
        return [_Table(location, suffix)]
    images = discover_images(location)
    if not all(isinstance(image, RejectedInput) for image in images):
        return images
    try:
        files = list_table_files(location) if is_directory(location) else []
    except InputError as error:
        return [RejectedInput(str(location), error)]
    return [_Table(location, get_table_suffix(files[0]) or "")] if files else images


def _list_earlier_outputs(directories: set[Location], template: str) -> set[Location]:
    """Return the files in `directories` that leansvm wrote under names that match `template`."""
    literal_parts = _PLACEHOLDER.split(Location.parse(template).stem)[::2]
    stem_pattern = re.compile(".*".join(map(re.escape, literal_parts)))
    root = _normalize_location(get_fixed_directory(template))
    return {
        file
        for directory in directories
        if f"{_normalize_location(directory)}/".startswith(f"{root}/")
        for output in list_outputs(directory)
        if stem_pattern.fullmatch(output.location.stem) and output.location.suffix != ".yaml"
        for file in list_intact_files(output)
    }


def _fill_template(template: str, image: Image, default: str | None = None) -> str:
    """Fill the placeholders of `template` from `image`, with `default` for any that it lacks."""
    values = {
        "name": image.name,
        "folder": image.location.parent.name,
        "tile": image.tile,
        "date": image.date and f"{image.date:%Y-%m-%d}",
    }

    def get_value(match: re.Match[str]) -> str:
        if not (value := values[match[1]] or default):
            raise InputError(
                f"{image} has no {match[1]} to put in {match[0]}; use {{name}} instead"
            )
        return re.sub(r"^\.+$|[/\\]", "_", value)  # a catalogue's id must not change directory

    return _PLACEHOLDER.sub(get_value, template)


def _list_masks(images: Sequence[Image], options: ClassifySection) -> list[str]:
    """Return the masks of `images`. An undated one among dated ones, such as a DEM, has none."""
    templates = () if options.mask is None or options.mask == "none" else to_tuple(options.mask)
    masked_images = [image for image in images if image.date] or images
    masks = (_fill_template(mask, image, "?") for image in masked_images for mask in templates)
    return list(dict.fromkeys(masks))


def _group_by_output(
    images: list[Image],
    options: ClassifySection,
    rejected: list[RejectedInput],
    *,
    is_composite: bool,
) -> Iterator[tuple[str, list[Image]]]:
    """Yield each output's name with its images, and add to `rejected` those that fit none."""
    static_images = []  # such as a DEM, which goes into every composite
    if is_composite and any(image.date for image in images):
        static_images = [i for i in images if not (i.date or i.tile or i.is_directory)]
    images_by_output: dict[str, list[Image]] = {}
    for image in images:
        try:
            if image not in static_images:
                name = _fill_template(options.output, image)
                images_by_output.setdefault(name, []).append(image)
        except InputError as error:
            rejected.append(RejectedInput(str(image), error))
    for name, group in images_by_output.items():
        if is_composite:
            yield name, drop_superseded(_drop_incomplete(group, options, rejected)) + static_images
            continue
        acquisitions: dict[object, list[Image]] = {}  # one may be delivered in two parts
        for image in drop_superseded(group):
            key = image.product.acquisition if image.product else image.location
            acquisitions.setdefault(key, []).append(image)
        yield from ((name, parts) for parts in acquisitions.values())


def _drop_incomplete(
    images: list[Image], options: ClassifySection, rejected: list[RejectedInput]
) -> list[Image]:
    """Move to `rejected` the products that lack files which others of their sensor have."""
    contents = [_list_contents(image, options) for image in images]
    sensors = [image.product.sensor if image.product else None for image in images]
    expected_by_sensor: dict[str | None, set[str]] = {}
    for sensor, content in zip(sensors, contents, strict=True):
        expected_by_sensor.setdefault(sensor, set()).update(content)
    complete_images = []
    for image, sensor, content in zip(images, sensors, contents, strict=True):
        if sensor and (absent := expected_by_sensor[sensor] - content):
            reason = f"{image} is incomplete: it lacks {format_list(sorted(absent))}"
            rejected.append(RejectedInput(str(image), InputError(f"{reason}; download it again")))
        else:
            complete_images.append(image)
    return complete_images or images


def _list_contents(image: Image, options: ClassifySection) -> set[str]:
    """Return the names of the default bands, and of the cloud mask, that a product has."""
    if not image.product:
        return set()
    names = {str(asset.bands[0].name) for asset in image.product.assets if asset.is_default}
    return names if image.product.absent_mask or options.mask else names | {"its cloud mask"}


def _create_scene_request(
    images: list[Image], name: str, section: ClassifySection, owner: Owner, *, is_seasonal: bool
) -> ClassificationRequest:
    """Return the request that maps `images` to the output `name`."""
    options, is_composite = section, bool(section.composite) or is_seasonal
    if len(images) > 1 and not is_composite:
        options = replace(options, composite="all")  # the parts of one acquisition
    if masks := _list_masks(images, section):
        options = replace(options, mask=masks[0] if len(masks) == 1 else tuple(masks))
    has_periods = is_seasonal or bool(section.composite and Period.parse(section.composite))
    if not has_periods and all(image.has_single_date for image in images):
        # The dates have selected the images, so widening them must not outdate the map.
        options = replace(options, dates=None)
    origin = None
    if name != section.output and not is_composite:
        source, product = images[0].location, images[0].product
        if product and (section.stac or not re.search(r"\{(name|folder)\}", section.output)):
            source = Location.parse(name).with_name(product.acquisition)  # reprocessing keeps it
        origin = Origin(compute_fingerprint(section.inputs), str(source))
    output = Output.parse(name, origin=origin, owner=owner)
    inputs = tuple(image.location for image in images)
    return ClassificationRequest(inputs, output, options, images=tuple(images))


def _create_table_request(
    table: _Table, options: ClassifySection, owner: Owner
) -> ClassificationRequest:
    """Return the request for `table`, whose output takes its suffix in place of a map's."""
    source = table.location
    name = _fill_template(options.output, Image(source, (source,), get_table_stem(source)))
    location = Location.parse(name)
    if not (get_table_suffix(location) or name.endswith("/") or is_directory_name(location)):
        name = location.with_name(location.stem + table.suffix).text
    is_templated = name != options.output
    origin = Origin(compute_fingerprint(options.inputs), str(source)) if is_templated else None
    output = Output.parse(name, origin=origin, owner=owner)
    return ClassificationRequest((source,), output, options, is_table=True)


def _check_distinct_outputs(requests: list[ClassificationRequest]) -> None:
    """Raise if an output of `requests` would replace an input, or another of their outputs."""
    roles = {
        _normalize_location(file): f"the input {file}"
        for request in requests
        for file in _list_named_files(request)
    }
    for request in requests:
        for target in request.targets:
            if (key := _normalize_location(target)) in roles:
                remedy = "" if request.is_table else ", or join them with classify.composite"
                raise InputError(
                    f"an output for {request.name} would be {target}, which is also {roles[key]}; "
                    f"tell them apart with {{name}} or {{folder}} in classify.output{remedy}"
                )
            roles[key] = f"an output for {request.name}"


def _list_named_files(request: ClassificationRequest) -> list[Location]:
    """Return the files of `request` that are known without resolving it, and a VRT's sources."""
    if request.is_table:
        return list(request.inputs)
    files = [file for image in request.images for file in image.files]
    files += map(Location.parse, to_tuple(request.options.mask or ()))
    for vrt in [file for file in files if file.suffix == ".vrt"]:
        try:
            files += [source.location for source in resolve_file(vrt).list_sources()]
        except InputError as error:
            logger.debug("Cannot list the sources of %s: %s", vrt, error)
    return files


def _normalize_location(location: Location) -> str:
    """Return a key that is equal for two names of one file. Some file systems ignore case."""
    return os.path.realpath(location.path).casefold() if location.path else location.text
