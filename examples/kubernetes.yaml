# Llama 3.3 70B on two nodes of 8 GPUs, through Ray. See docs/distributed.md.
# It fits Kubernetes' schema, and has not been run on a cluster.
#
# Build the image from the Dockerfile, and name it in the two places below. Then:
#
#   kubectl create secret generic minivllm --from-literal=HF_TOKEN=hf_... \
#     --from-literal=MINIVLLM_API_KEY=$(openssl rand -hex 32) \
#     --from-literal=RAY_AUTH_TOKEN=$(openssl rand -hex 32)
#   kubectl apply -f examples/kubernetes.yaml
apiVersion: apps/v1
kind: Deployment
metadata: {name: minivllm-head}
spec:
  strategy: {type: Recreate}  # a new head needs the old one's GPUs
  selector:
    matchLabels: {app: minivllm, role: head}
  template:
    metadata:
      labels: {app: minivllm, role: head}
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40  # above --shutdown-timeout
      containers:
        - name: head
          image: registry.example.com/minivllm:latest
          command: [sh, -ec]
          args:
            - |
              ray start --head --port 6379 --include-dashboard false --disable-usage-stats
              export RAY_ADDRESS=auto
              # A size that the cluster cannot hold is refused, so wait for the other node.
              until python -c 'import ray; ray.init(); exit(ray.cluster_resources()["GPU"] < 16)'
              do sleep 5; done
              exec minivllm serve meta-llama/Llama-3.3-70B-Instruct -tp 8 -pp 2 \
                --distributed-executor-backend ray --host 0.0.0.0 --port 8000
          env: [{name: RAY_AUTH_MODE, value: token}]
          envFrom: [{secretRef: {name: minivllm}}]
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
          startupProbe:  # an hour, for the download
            httpGet: {path: /health, port: 8000}
            periodSeconds: 10
            failureThreshold: 360
          livenessProbe:
            httpGet: {path: /health, port: 8000}
          readinessProbe:
            httpGet: {path: /health/ready, port: 8000}
      volumes: [{name: shm, emptyDir: {medium: Memory}}]  # NCCL needs more than the default 64 MB
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: minivllm-node}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: minivllm, role: node}
  template:
    metadata:
      labels: {app: minivllm, role: node}
    spec:
      enableServiceLinks: false
      containers:
        - name: node
          image: registry.example.com/minivllm:latest
          command: [ray, start, "--address=minivllm-ray:6379", --block]
          env: [{name: RAY_AUTH_MODE, value: token}]
          envFrom: [{secretRef: {name: minivllm}}]
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts: [{name: shm, mountPath: /dev/shm}]
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
---
apiVersion: v1
kind: Service
metadata: {name: minivllm-ray}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # the head is not ready until the nodes have joined it
  selector: {app: minivllm, role: head}
  ports: [{port: 6379}]
---
apiVersion: v1
kind: Service
metadata: {name: minivllm}
spec:
  selector: {app: minivllm, role: head}
  ports: [{port: 8000}]
---
# Ray and NCCL trust their network, so other pods may reach only the API port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: minivllm}
spec:
  podSelector:
    matchLabels: {app: minivllm}
  ingress:
    - from: [{podSelector: {matchLabels: {app: minivllm}}}]
    - ports: [{port: 8000}]
