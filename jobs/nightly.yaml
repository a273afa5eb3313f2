# Classify whatever has arrived. Copy this file to /srv/leansvm, beside training/ and incoming/.
# systemd/ and kubernetes/ schedule it; with cron: 0 2 * * * leansvm run /srv/leansvm/nightly.yaml

model: model/model.json
train:
  image: training/scene.tif
  labels: training/labels.gpkg
  field: class
classify:
  inputs: incoming/*.tif
  output: maps/{name}.tif
  quicklook: true
