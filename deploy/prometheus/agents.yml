# The GPU nodes to scrape, such as [gpu-a01:9410, gpu-a02:9410]. Prometheus notices changes by itself.
- targets: []
