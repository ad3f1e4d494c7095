# elastic_loop.py as a KubeRay RayJob on 2 to 8 spot workers with one GPU each:
#     kubectl apply -f examples/rayjob.yaml
#
# The fields follow KubeRay's ray.io/v1 API, but this manifest has not been run on a cluster. Before you apply it:
# - build an image with waypost[ray,s3], ray[default] and elastic_loop.py in /app, and name it below;
# - name your bucket, create the service account `waypost-training`, and give it access to the bucket;
# - change the spot label and taint, which are GKE's. Without GPUs, delete --gpus and each nvidia.com/gpu.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: waypost-elastic
spec:
  entrypoint: waypost run /app/elastic_loop.py:train --workers 2:8 --gpus 1 --checkpoint s3://my-bucket/runs/elastic
  # A lost worker costs no retry. If the head or the driver is lost, KubeRay runs the same command on a new cluster,
  # and that resumes from the last checkpoint. It deletes the old cluster first, which may cut its last save short.
  backoffLimit: 5
  shutdownAfterJobFinishes: true
  # Workers save by themselves when the driver is killed, as by `ray job stop`. This keeps their pods for that.
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0" # the image's
    # Workers that waypost has asked for and that have no room are the demand which the autoscaler sees.
    enableInTreeAutoscaling: true
    autoscalerOptions:
      idleTimeoutSeconds: 120
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # the driver runs here, and no worker does
      template:
        spec:
          restartPolicy: Never
          serviceAccountName: &account waypost-training
          # With no toleration of the spot taint, the head stays on an ordinary node.
          containers:
            - name: ray-head
              image: &image my-registry/my-training:1
              env:
                # The seconds from SIGTERM to SIGKILL in `ray job stop`. A loop is saved even with the default of 3.
                # With more, the job counts as stopped only once it is saved, and restart mode finishes its step.
                - { name: RAY_JOB_STOP_WAIT_TIME_S, value: "300" }
              resources:
                requests: { cpu: "1", memory: 4Gi }
                limits: { cpu: "1", memory: 4Gi }
    workerGroupSpecs:
      - groupName: spot
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams:
          # No tensor goes through Ray's object store, which would take 30% of the memory, in /dev/shm.
          object-store-memory: "268435456"
        template:
          spec:
            restartPolicy: Never # the autoscaler replaces a pod that has ended
            serviceAccountName: *account
            nodeSelector:
              cloud.google.com/gke-spot: "true"
            tolerations:
              - { key: cloud.google.com/gke-spot, operator: Equal, value: "true", effect: NoSchedule }
              - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
            containers:
              - name: ray-worker
                image: *image
                resources: # one worker to a pod; the memory includes what /dev/shm holds
                  requests: { cpu: "1", memory: 12Gi, nvidia.com/gpu: "1" }
                  limits: { cpu: "1", memory: 12Gi, nvidia.com/gpu: "1" }
                volumeMounts:
                  - { name: shared-memory, mountPath: /dev/shm }
            volumes:
              # Saves and snapshots are staged here. This is for up to 1 GiB of state to a pod; docs/levels.md has the rule.
              - name: shared-memory
                emptyDir: { medium: Memory, sizeLimit: 8Gi }
