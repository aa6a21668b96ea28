# A Compose override that runs attnd on an NVIDIA GPU. It requires the NVIDIA Container Toolkit, and
# uses its runtime because the toolkit's hook alone does not mount the driver's Vulkan files.
services:
  attnd:
    runtime: nvidia
    environment:
      FLAGS_backend: vulkan
      NVIDIA_VISIBLE_DEVICES: ${ATTND_GPU:-0}
