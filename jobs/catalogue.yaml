# Every night, map a catalogue's new Items into a bucket: leansvm run jobs/catalogue.yaml
# It needs the extra [stac]. Put in your own catalogue, area, model and bucket.
model: s3://my-bucket/model.json

classify:
  stac:
    url: https://stac.example.com/v1
    collections: [sentinel-2-l2a]
    query: {"eo:cloud_cover": {lt: 60}}
    # sign: planetary_computer.sign # where the assets' URLs need a signature
  aoi: [15.0, 46.85, 15.15, 46.96] # west, south, east, north; or a file of polygons
  dates: 2024-06-01/2030-12-31
  output: s3://my-bucket/maps/{tile}_{date}.tif
