# Prometheus and Grafana for runs on this machine: docker compose -f k8s/monitoring/compose.yaml up
name: genk8s-monitoring
services:
  prometheus:
    image: prom/prometheus:v3.5.0
    # A laptop's run serves its metrics on loopback only.
    network_mode: host
    command: [--config.file=/etc/prometheus/prometheus.yml, --web.listen-address=127.0.0.1:9090]
    volumes:
      - ./prometheus-laptop.yaml:/etc/prometheus/prometheus.yml:ro
      - ../../charts/genk8s/alerts/rules.yaml:/etc/prometheus/rules.yaml:ro
      - prometheus:/prometheus
  grafana:
    image: grafana/grafana:12.2.0
    network_mode: host
    depends_on: [prometheus]
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/runs.json
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/genk8s.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/genk8s.yaml:ro
      - ../../charts/genk8s/dashboards:/etc/grafana/dashboards:ro
volumes:
  prometheus:
