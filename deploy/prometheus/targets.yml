# List each server's --metrics_listen address here.
- targets: ["127.0.0.1:7412"]
