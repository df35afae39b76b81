apiVersion: 1
providers:
  - name: genk8s
    type: file
    options: {path: /etc/grafana/dashboards}
