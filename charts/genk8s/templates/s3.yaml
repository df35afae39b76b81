{{- if .Values.s3.enabled -}}
{{- if not (or .Values.s3.image .Values.image.registry) }}
  {{- fail "s3.enabled needs the server's image. Set image.registry to where `make push` put it, or s3.image." }}
{{- end -}}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "genk8s.metadata" (list . "genk8s-s3") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.s3.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests:
      storage: {{ .Values.s3.size | quote }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "genk8s.metadata" (list . "genk8s-s3") | nindent 2 }}
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: genk8s-s3
  ports:
    - {name: s3, port: 9000}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "genk8s.metadata" (list . "genk8s-s3") | nindent 2 }}
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels:
      app.kubernetes.io/name: genk8s-s3
  template:
    metadata:
      labels:
        app.kubernetes.io/name: genk8s-s3
        sidecar.istio.io/inject: "false"
    spec:
      {{- include "genk8s.podSettings" . | nindent 6 }}
      containers:
        - name: s3
          image: {{ .Values.s3.image | default (include "genk8s.image" (list . "s3")) | quote }}
          # MinIO takes a folder at the top of its volume for a bucket.
          command: [sh, -c, 'mkdir -p "/data/store/$BUCKET" && exec minio server --certs-dir /data/certs /data/store']
          env:
            - {name: BUCKET, value: {{ index (include "genk8s.bucket" . | splitList "/") 2 | quote }}}
            - {name: MINIO_BROWSER, value: "off"}
            - {name: MINIO_UPDATE, value: "off"}
            {{- range $name, $key := dict "MINIO_ROOT_USER" "AWS_ACCESS_KEY_ID" "MINIO_ROOT_PASSWORD" "AWS_SECRET_ACCESS_KEY" }}
            - name: {{ $name }}
              valueFrom:
                secretKeyRef: {name: {{ include "genk8s.secret" $ | quote }}, key: {{ $key }}}
            {{- end }}
          ports:
            - {name: s3, containerPort: 9000}
          readinessProbe:
            httpGet: {path: /minio/health/cluster, port: s3}
            periodSeconds: 3
            timeoutSeconds: 5
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          volumeMounts:
            - {name: data, mountPath: /data}
          {{- include "genk8s.containerSettings" . | nindent 10 }}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: genk8s-s3}
{{- end }}
