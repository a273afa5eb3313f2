# A year's map of a region, from every cloudy image of it: leansvm run jobs/region.yaml
# It runs on `leansvm demo season --season`. Next year, change only `dates` and `output`.
model: ../out/region/model.json

train:
  image: ../season/granules
  dates: 2023-01-01/2023-12-31
  composite: 2M
  labels: ../season/labels.gpkg

classify:
  inputs: ../season/granules/*
  dates: 2024-01-01/2024-12-31
  output: ../out/region/2024.tif # or {tile}.tif, for a map of each tile
  smooth: 5
  min_patch: 12
  quicklook: true
