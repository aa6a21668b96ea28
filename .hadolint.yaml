failure-threshold: style
ignored:
  # Debian drops a package's old version with each fix, so pinned ones would soon not install.
  - DL3008
