# A year's map of a region: `leansvm run config.yaml` trains on 2023, then maps 2024.
# Paths are relative to this file. The granules and labels are simulated.

model: out/model.json

train:
  image: granules
  dates: 2023-01-01/2023-12-31
  composite: 2M # six cloud-free images, each the median of two months
  labels: labels.gpkg

classify:
  inputs: granules/*
  dates: 2024-01-01/2024-12-31 # the bands and the composite period come from the model
  output: out/2024.tif # inputs that share an output make one map
  smooth: 5
  quicklook: true
