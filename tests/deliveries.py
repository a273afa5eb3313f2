"""The simulated scene as satellite products and STAC Items, with a cloud over its first rows."""

from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
from rasterio import Affine, warp

from leansvm import LeanSVC
from tests import world
from tests.world import TRANSFORM, write_raster

VALUES, TRUTH = world.make_pixels()
NAMES = "blue", "green", "red", "nir08"
CLOUD = np.indices(TRUTH.shape)[0] < 20
CLEAR_MAP = np.where(CLOUD, 0, TRUTH)
MSI = "B02", "B03", "B04", "B8A"
JP2 = {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}


def make_reflectance_model():
    """Return a model of reflectance under the common names, trained without any product."""
    frame = pd.DataFrame(VALUES.reshape(4, -1).T[::7] / 1e4, columns=NAMES)
    return LeanSVC(C=10, gamma=0.25, prototypes=2).fit(frame, TRUTH.ravel()[::7]).model_


def write_nested_raster(path, values, names=None, **profile):
    """Write a raster at `path`, and any directories above it."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return write_raster(path, values, names, **profile)


def _add_cloud(values):
    return np.where(CLOUD, 8_000, values).astype("uint16")


def write_safe(
    directory=".", day="20230601", baseline="0509", level="2A", tile="T33TWL", values=VALUES
):
    """Write a Sentinel-2 product in `directory`, and return its path."""
    name = f"S2A_MSIL{level}_{day}T100031_N{baseline}_R122_{tile}_{day}T160000"
    root, offset = Path(directory, f"{name}.SAFE"), 1_000 * (baseline >= "0400")
    images = "GRANULE/G/IMG_DATA/" + "R10m/" * (level == "2A")
    paths = [f"{images}{tile}_{day}T100031_{band}" + "_10m" * (level == "2A") for band in MSI]
    for path, plane in zip(paths, _add_cloud(values) + offset, strict=True):
        write_nested_raster(root / f"{path}.jp2", plane.astype("uint16"), **JP2)
    coarse = {"transform": TRANSFORM @ Affine.scale(2), **JP2}
    if level == "2A":
        paths.append(f"GRANULE/G/IMG_DATA/R20m/{tile}_{day}T100031_SCL_20m")
        classes = np.where(CLOUD, 9, np.array([0, 4, 11, 6])[TRUTH]).astype("uint8")
        write_nested_raster(root / f"{paths[-1]}.jp2", classes[::2, ::2], **coarse)
    elif offset:
        flags = np.stack([CLOUD, 0 * CLOUD, ~CLOUD]).astype("uint8")[:, ::2, ::2]
        write_nested_raster(root / "GRANULE/G/QI_DATA/MSK_CLASSI_B00.jp2", flags, **coarse)
    else:
        ring = " ".join(f"{x} {y}" for x, y in world.make_box(0, 0, 120, 20).exterior.coords)
        (root / "GRANULE/G/QI_DATA").mkdir()
        (root / "GRANULE/G/QI_DATA/MSK_CLOUDS_B00.gml").write_text(
            f'<Mask xmlns:g="gml"><g:Polygon><g:posList>{ring}</g:posList></g:Polygon></Mask>'
        )
    kind, prefix = ("BOA", "BOA_") if level == "2A" else ("RADIO", "")
    added = f'<{kind}_ADD_OFFSET band_id="{{}}">-1000</{kind}_ADD_OFFSET>'
    properties = {
        "PRODUCT_URI": root.name,
        "PRODUCT_START_TIME": f"{datetime.strptime(day, '%Y%m%d'):%Y-%m-%d}T10:00:31.024Z",
        "PROCESSING_BASELINE": f"{baseline[:2]}.{baseline[2:]}",
        f"{prefix}QUANTIFICATION_VALUE": 10_000,
    }
    elements = [f"<{key}>{value}</{key}>" for key, value in properties.items()]
    elements += [f"<IMAGE_FILE>{path}</IMAGE_FILE>" for path in paths]
    elements += [added.format(number) for number in range(13 if offset else 0)]
    (root / f"MTD_MSIL{level}.xml").write_text(f"<Product>{''.join(elements)}</Product>")
    return root


def write_landsat(sensor="LC08", directory=None):
    """Write a Landsat product of `sensor`, and return its directory."""
    name = f"{sensor}_L2SP_190028_20230601_20230607_02_T1"
    root, numbers = Path(directory or name), range(2, 6) if sensor == "LC08" else range(1, 5)
    raw_values = np.round((_add_cloud(VALUES) / 1e4 + 0.2) / 2.75e-5).astype("uint16")
    for number, plane in zip(numbers, raw_values, strict=True):
        write_nested_raster(root / f"{name}_SR_B{number}.TIF", plane, nodata=0)
    write_nested_raster(
        root / f"{name}_QA_PIXEL.TIF", np.where(CLOUD, 22_280, 21_824).astype("uint16")
    )

    def format_group(title, scale, offset):
        lines = [
            f"REFLECTANCE_MULT_BAND_{number} = {scale}\nREFLECTANCE_ADD_BAND_{number} = {offset}"
            for number in numbers
        ]
        return "\n".join([f"GROUP = {title}", *lines, f"END_GROUP = {title}\n"])

    text = format_group("LEVEL2_SURFACE", 2.75e-5, -0.2) + format_group(
        "LEVEL1_RESCALING", 2e-5, -0.1
    )
    (root / f"{name}_MTL.txt").write_text(text)
    return root


def write_hls(kind="L30"):
    """Write an HLS granule of `kind`, and return its directory."""
    root = Path(f"HLS.{kind}.T33TWL.2023152T100031.v2.0")
    tokens = ("B02", "B03", "B04", "B05") if kind == "L30" else MSI
    for token, plane in zip(tokens, _add_cloud(VALUES), strict=True):
        write_nested_raster(root / f"{root}.{token}.tif", plane.astype("int16"))
    write_nested_raster(
        root / f"{root}.Fmask.tif", np.where(CLOUD, 66, 64 + 32 * (TRUTH == 3)).astype("uint8")
    )
    return root


def write_item(
    day="2023-06-01", added=1_000, base="", keys=MSI, declared=None, values=VALUES, **properties
):
    """Return a Sentinel-2 Item, with `added` in its pixels, whose links start at `base`."""
    name = f"S2A_33TWL_{day.replace('-', '')}_0_L2A"
    planes = dict(zip(keys, _add_cloud(values) + added, strict=True))
    planes["SCL"] = np.where(CLOUD, 9, 4).astype("uint8")
    assets = {}
    for key, plane in planes.items():
        path = write_nested_raster(Path(name, f"{key}.tif"), plane)
        assets[key] = {"href": f"{base}{path}"} | ((declared or {}) if key != "SCL" else {})
    bounds = warp.transform_bounds(world.CRS, "EPSG:4326", *world.make_box(0, 0, 120, 90).bounds)
    properties = {"datetime": f"{day}T10:00:31Z", "platform": "sentinel-2a"} | properties
    feature = {"type": "Feature", "stac_version": "1.0.0", "geometry": None, "links": []}
    return feature | {"id": name, "bbox": list(bounds), "properties": properties, "assets": assets}


def sign_item(item):
    """Sign `item` with the query that the server currently requires."""
    for asset in item.assets.values():
        asset.href = f"{asset.href.partition('?')[0]}?{Path('required').read_text()}"
    return item
