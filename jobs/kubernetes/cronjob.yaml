# Classifies whatever has arrived in a bucket, every night. Inputs, model, maps and the state for
# resuming are all in the bucket, so the pod needs no volume. Push the image where your cluster can
# pull it, put your bucket's name below, and its AWS_* variables in the secret leansvm-bucket.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: leansvm
spec:
  schedule: "0 2 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2 # a retry resumes from the finished chunks
      template:
        spec:
          restartPolicy: Never
          securityContext: {runAsNonRoot: true}
          containers:
            - name: leansvm
              image: leansvm:0.3.0
              args:
                - run
                - /etc/leansvm/nightly.yaml
                - --set=model=s3://my-bucket/model/model.json
                - --set=train.image=s3://my-bucket/training/scene.tif
                - --set=train.labels=s3://my-bucket/training/labels.gpkg
                - --set=classify.inputs=s3://my-bucket/incoming/*.tif
                - --set=classify.output=s3://my-bucket/maps/{name}.tif
              envFrom:
                - secretRef: {name: leansvm-bucket}
              resources:
                requests: {cpu: "4", memory: 2Gi}
                limits: {cpu: "4", memory: 4Gi}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
