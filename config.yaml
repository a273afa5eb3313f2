# A leansvm job: `leansvm run config.yaml` trains if needed, then classifies what is not yet done.
# Paths are relative to this file. The demo's scene and labels are simulated.

model: out/model.json # its report is written beside it, as model.html

train: # leave this section out to use an existing model
  image: demo/scene.tif # or band files, a directory, a product or a URL; or `table:` instead
  labels: demo/labels.gpkg # polygons, points, a CSV of coordinates or a label raster
  field: class
  # bands: [green, red, nir] # by name, or by number from 1
  # method: refined # or the papers' direct, qp or fixed_point
  # prototypes: auto # for each decision; auto grows from 2 until within tolerance
  # tolerance: 0.005 # the accuracy that auto may lose against the SVM
  # classes:
  #   water: {name: Open water, colour: "#2166ac"}

classify:
  inputs: demo/scene*.tif # files, globs or URLs: rasters, products, tables or directories
  output: out/{name}.tif
  quicklook: true # a PNG with a legend and class areas
  # confidence: true # a layer of calibrated confidence
  # novelty: true # a layer of the pixels that are unlike every class
  # smooth: 5 # remove speckle, preserving edges
  # min_patch: 12 # a minimum mapping unit, in pixels
  # mask: masks/{name}.tif # a cloud mask, and its values to exclude
  # mask_values: [3, 8, 9, 10]

# Two local Dask processes. Leave `cluster` out for threads of this process, which start sooner,
# or use a running cluster with {scheduler: "tcp://host:8786"}.
cluster: {workers: 2}
