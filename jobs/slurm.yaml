# The demo on SLURM, from a login node: pip install dask-jobqueue, then leansvm run jobs/slurm.yaml

model: ../out/model.json
train:
  image: ../demo/scene.tif
  labels: ../demo/labels.gpkg
  field: class
classify:
  inputs: ../demo/scene*.tif
  output: ../out/{name}.tif
cluster:
  class: dask_jobqueue.SLURMCluster
  workers: 2 # jobs; one that reaches its walltime is replaced
  # max_workers: 50 # grow to this many while there is work
  timeout: 3600 # seconds that the jobs may wait in the queue
  options: # the arguments of SLURMCluster; add your queue, account and network interface
    cores: 8
    processes: 1
    memory: 8 GiB
    walltime: "01:00:00"
    security: true # temporary certificates, so that other users cannot submit work
    shared_temp_directory: . # where the nodes find them: a shared directory
    scheduler_options: {dashboard_address: "127.0.0.1:0"}
