self-hosted-runner:
  labels: [h100, a100, gpu]
