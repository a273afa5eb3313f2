# The demo on a running cluster: leansvm run jobs/remote.yaml --scheduler tls://HOST:8786
# Its scheduler and workers need this version of leansvm, and its workers the inputs at the same path.

model: ../out/model.json
train:
  image: ../demo/scene.tif
  labels: ../demo/labels.gpkg
  field: class
classify:
  inputs: ../demo/scene*.tif
  output: ../out/{name}.tif
cluster:
  scheduler: tls://127.0.0.1:8786
  tls: # leave out for a tcp:// address
    ca_file: tls/ca.pem
    cert: tls/client.pem
    key: tls/client.key
