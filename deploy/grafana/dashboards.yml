apiVersion: 1
providers:
  - name: volstream
    type: file
    options:
      path: /etc/grafana/dashboards
