# The demo on two local processes: leansvm run jobs/local.yaml

model: ../out/model.json
train:
  image: ../demo/scene.tif
  labels: ../demo/labels.gpkg
  field: class
classify:
  inputs: ../demo/scene*.tif
  output: ../out/{name}.tif
cluster:
  workers: 2
