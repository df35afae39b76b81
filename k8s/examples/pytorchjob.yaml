# Written by `make charts`.
# genk8s submit randar --nodes 2:4 --gpus 8 --kind pytorchjob --name example --secret s3-keys --dry-run \
#   --image registry.example.com/team/genk8s-randar:0.1.0 --out s3://my-bucket/runs/example \
#   data.path=s3://my-bucket/data/imagenet-llamagen-adm-256_codes
# Replace change-me with a new id each time the job is created: its outcome is stored under that.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: example
  labels:
    genk8s.io/job: example
    genk8s.io/role: worker
  annotations:
    genk8s.io/job-id: change-me
    genk8s.io/nodes: "2:4"
    genk8s.io/task: train
    genk8s.io/family: randar
    genk8s.io/run: s3://my-bucket/runs/example
spec:
  elasticPolicy:
    maxReplicas: 4
    minReplicas: 2
    rdzvHost: example-rdzv
    rdzvPort: 29400
  nprocPerNode: "8"
  pytorchReplicaSpecs:
    Worker:
      replicas: 4
      restartPolicy: ExitCode
      template:
        metadata:
          labels:
            sidecar.istio.io/inject: 'false'
            genk8s.io/job: example
            genk8s.io/role: worker
        spec:
          containers:
          - name: pytorch
            image: registry.example.com/team/genk8s-randar:0.1.0
            command:
            - python
            args:
            - -m
            - genk8s_trainers.launcher
            - randar
            - data.path=s3://my-bucket/data/imagenet-llamagen-adm-256_codes
            - --default-preset
            - main
            - --name
            - example
            - --job-id
            - change-me
            - --nodes
            - "2:4"
            - --procs
            - "8"
            - --grace
            - "115"
            - --gpus
            - "8"
            - --rendezvous
            - example-rdzv:29400
            - --out
            - s3://my-bucket/runs/example
            env:
            - name: GENK8S_ADDRESS
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            - name: GENK8S_NODE
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            - name: GENK8S_CORES
              valueFrom:
                resourceFieldRef:
                  resource: requests.cpu
            - name: GENK8S_DISK
              valueFrom:
                resourceFieldRef:
                  resource: requests.ephemeral-storage
            envFrom:
            - secretRef:
                name: s3-keys
            - secretRef:
                name: s3-keys
              prefix: GENK8S_SECRET_
            ports:
            - name: metrics
              containerPort: 9400
            resources:
              requests:
                cpu: "16"
                memory: "64Gi"
                ephemeral-storage: "30Gi"
              limits:
                nvidia.com/gpu: "8"
            volumeMounts:
            - name: shared-memory
              mountPath: /dev/shm
            - name: scratch
              mountPath: /tmp
            securityContext:
              allowPrivilegeEscalation: false
              capabilities:
                drop:
                - ALL
            terminationMessagePolicy: FallbackToLogsOnError
          volumes:
          - name: shared-memory
            emptyDir:
              medium: Memory
          - name: scratch
            emptyDir: {}
          automountServiceAccountToken: false
          enableServiceLinks: false
          shareProcessNamespace: true
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            runAsGroup: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile:
              type: RuntimeDefault
          terminationGracePeriodSeconds: 120
          tolerations:
          - key: nvidia.com/gpu
            operator: Exists
            effect: NoSchedule
          - key: node.kubernetes.io/not-ready
            operator: Exists
            effect: NoExecute
            tolerationSeconds: 30
          - key: node.kubernetes.io/unreachable
            operator: Exists
            effect: NoExecute
            tolerationSeconds: 30
  runPolicy:
    cleanPodPolicy: Running
    schedulingPolicy:
      minAvailable: 2
    suspend: false
---
apiVersion: batch/v1
kind: Job
metadata:
  name: example-rdzv
  labels:
    genk8s.io/job: example
    genk8s.io/role: rendezvous
  annotations:
    genk8s.io/job-id: change-me
spec:
  backoffLimit: 1000
  suspend: false
  template:
    metadata:
      labels:
        sidecar.istio.io/inject: 'false'
        genk8s.io/job: example
        genk8s.io/role: rendezvous
      annotations:
        cluster-autoscaler.kubernetes.io/safe-to-evict: 'false'
        karpenter.sh/do-not-disrupt: 'true'
    spec:
      containers:
      - name: rendezvous
        image: registry.example.com/team/genk8s-randar:0.1.0
        command:
        - python
        args:
        - -m
        - genk8s_trainers.rendezvous
        - --port
        - "29400"
        - --job-id
        - change-me
        - --out
        - s3://my-bucket/runs/example
        env:
        - name: GENK8S_ADDRESS
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        - name: GENK8S_NODE
          valueFrom:
            fieldRef:
              fieldPath: spec.nodeName
        - name: GENK8S_CORES
          valueFrom:
            resourceFieldRef:
              resource: requests.cpu
        - name: GENK8S_DISK
          valueFrom:
            resourceFieldRef:
              resource: requests.ephemeral-storage
        - name: NVIDIA_VISIBLE_DEVICES
          value: void
        envFrom:
        - secretRef:
            name: s3-keys
        - secretRef:
            name: s3-keys
          prefix: GENK8S_SECRET_
        ports:
        - name: rendezvous
          containerPort: 29400
        resources:
          requests:
            cpu: "50m"
            memory: "256Mi"
            ephemeral-storage: "256Mi"
          limits:
            memory: "256Mi"
        volumeMounts:
        - name: shared-memory
          mountPath: /dev/shm
        - name: scratch
          mountPath: /tmp
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
        terminationMessagePolicy: FallbackToLogsOnError
      volumes:
      - name: shared-memory
        emptyDir:
          medium: Memory
      - name: scratch
        emptyDir: {}
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
          - weight: 100
            preference:
              matchExpressions:
              - key: cloud.google.com/gke-spot
                operator: NotIn
                values:
                - 'true'
              - key: eks.amazonaws.com/capacityType
                operator: NotIn
                values:
                - SPOT
              - key: karpenter.sh/capacity-type
                operator: NotIn
                values:
                - spot
              - key: kubernetes.azure.com/scalesetpriority
                operator: NotIn
                values:
                - spot
      restartPolicy: OnFailure
      tolerations:
      - key: node.kubernetes.io/not-ready
        operator: Exists
        effect: NoExecute
        tolerationSeconds: 30
      - key: node.kubernetes.io/unreachable
        operator: Exists
        effect: NoExecute
        tolerationSeconds: 30
---
apiVersion: v1
kind: Service
metadata:
  name: example-rdzv
  labels:
    genk8s.io/job: example
    genk8s.io/role: rendezvous
  annotations:
    genk8s.io/job-id: change-me
spec:
  clusterIP: None
  selector:
    genk8s.io/job: example
    genk8s.io/role: rendezvous
  ports:
  - name: rendezvous
    port: 29400
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: example
  labels:
    genk8s.io/job: example
    genk8s.io/role: worker
  annotations:
    genk8s.io/job-id: change-me
spec:
  podSelector:
    matchLabels:
      genk8s.io/job: example
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          genk8s.io/job: example
  - ports:
    - port: metrics
      protocol: TCP
