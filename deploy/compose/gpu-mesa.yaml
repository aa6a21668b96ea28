# A Compose override that runs attnd on an AMD or Intel GPU, with the image's Mesa drivers.
services:
  attnd:
    devices: ["/dev/dri:/dev/dri"]
    group_add: ["${RENDER_GID:?set it to the output of stat -c %g /dev/dri/renderD128}"]
    environment:
      FLAGS_backend: vulkan
