apiVersion: 1
providers:
  - name: attnd
    folder: attnd
    type: file
    options:
      path: $ATTND_DASHBOARDS
