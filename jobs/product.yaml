# A map from each downloaded product: leansvm run jobs/product.yaml
# It runs on `leansvm demo season --season`. For your own, point it at SAFE directories, zips or tars.
model: ../out/product/model.json

train:
  image: ../season/granules/HLS.L30.T33TWM.2023176T100000.v2.0
  labels: ../season/labels.gpkg

classify:
  inputs: ../season/granules/*
  dates: 2024-06-01/2024-08-15 # a model of one summer day suits other summer days
  output: ../out/product/{tile}_{date}.tif
  quicklook: true
