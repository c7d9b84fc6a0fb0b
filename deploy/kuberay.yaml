# Replicas under KubeRay, which adds its own probes. Untested: this has never been applied to a
# cluster. Only serveConfigV2 has run, on a local Ray.
#   kubectl create secret generic depthbatch --from-literal=api-key=SECRET
#   kubectl apply -f deploy/kuberay.yaml
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: depthbatch
spec:
  upgradeStrategy: {type: None}  # a second cluster could not share the state folder
  serveConfigV2: |
    http_options: {port: 8000, keep_alive_timeout_s: 120}
    applications:
      - name: depthbatch
        import_path: depthbatch.replicas.application:build
        args:
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          replicas: 2
          max_replicas: 8
          threads: 4
          state_dir: /data/state
          workloads:
            background: {min_share: 0.2}
  rayClusterConfig:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}  # the front, and no replica
      template:
        spec:
          securityContext: {fsGroup: 1000}
          containers:
            - name: head
              image: depthbatch  # from deploy/Dockerfile; put your registry's name here
              env:
                - name: DEPTHBATCH_API_KEY
                  valueFrom:
                    secretKeyRef: {name: depthbatch, key: api-key}
              resources:
                limits: {cpu: "4", memory: 8Gi}
              volumeMounts:
                - {name: data, mountPath: /data}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: depthbatch}
    workerGroupSpecs:
      - groupName: engines
        minReplicas: 2
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: depthbatch
                resources:
                  limits: {cpu: "4", memory: 8Gi}  # as many cores as threads: a pod a replica
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: depthbatch
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
