# For a Prometheus without the operator: finds the same pods as the chart's PodMonitor. It must be allowed to list pods.
scrape_configs:
  - job_name: genk8s
    scrape_interval: 15s
    kubernetes_sd_configs:
      - role: pod
        selectors:
          - {role: pod, label: "genk8s.io/job,genk8s.io/role=worker"}
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], action: keep, regex: metrics}
      - {source_labels: [__meta_kubernetes_pod_phase], action: keep, regex: Running}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
      - {source_labels: [__meta_kubernetes_pod_node_name], target_label: node}
