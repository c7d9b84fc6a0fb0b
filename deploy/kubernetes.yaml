# One server. Untested: this has never been applied to a cluster.
#   kubectl create secret generic depthbatch --from-literal=api-key=SECRET
#   kubectl apply -f deploy/kubernetes.yaml
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: depthbatch
spec:
  replicas: 1  # a batch job and a request's record are known to one server only
  serviceName: depthbatch
  selector:
    matchLabels: {app: depthbatch}
  template:
    metadata:
      labels: {app: depthbatch}
    spec:
      terminationGracePeriodSeconds: 35  # the sleep below, --drain-seconds, and a little more
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: server
          image: depthbatch  # from deploy/Dockerfile; put your registry's name here
          args: [serve, HuggingFaceTB/SmolLM2-135M-Instruct, --host, 0.0.0.0]
          env:
            - name: DEPTHBATCH_API_KEY
              valueFrom:
                secretKeyRef: {name: depthbatch, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {cpu: "4", memory: 8Gi}  # threads and the cache follow these
          startupProbe:  # the port opens once the model has loaded
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
          livenessProbe:  # not /health, since the server restarts its own engine
            httpGet: {path: /health/live, port: http}
            timeoutSeconds: 5
          lifecycle:
            preStop:  # so that the Service stops sending before the port closes
              exec: {command: [sleep, "5"]}
          securityContext: {readOnlyRootFilesystem: true, allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: depthbatch
spec:
  selector: {app: depthbatch}
  ports:
    - {name: http, port: 8000, targetPort: http}
