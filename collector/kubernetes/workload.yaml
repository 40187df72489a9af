# An instrumented job. Put in your own image, with otel-llmstats installed, and your own program.
apiVersion: batch/v1
kind: Job
metadata:
  name: generate
spec:
  completions: 2
  parallelism: 2
  completionMode: Indexed
  template:
    metadata:
      # The downward API shows a pod its own labels, not its node's. So the pool is named twice:
      # here, and in the node selector that holds the pod to it.
      labels:
        device-pool: h100-private
      annotations:
        job-arn: "" # if whatever submits the job has one
    spec:
      nodeSelector:
        device-pool: h100-private
      restartPolicy: Never
      containers:
        - name: model
          image: registry.example.com/my-model:1.0
          command: [otel-llmstats, run, --, python, generate.py]
          env:
            - name: OTEL_SERVICE_NAME
              value: generate
            - name: OTEL_EXPORTER_OTLP_ENDPOINT
              value: http://gateway.llmstats:4317
            - name: OTEL_LLMSTATS_DEVICE_POOL
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['device-pool']
            - name: OTEL_LLMSTATS_JOB_ARN
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['job-arn']
            - name: JOB_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/job-name']
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: OTEL_RESOURCE_ATTRIBUTES
              value: job_id=$(JOB_NAME),k8s.pod.name=$(POD_NAME)
          resources:
            limits:
              nvidia.com/gpu: 1
