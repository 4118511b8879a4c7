# kubectl apply -k deploy/kubernetes, after you have set the images here and the addresses in config.yaml,
# and created the secrets that docs/fleet.md lists. Kafka, ClickHouse and Alertmanager are your own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: laterank
resources: [agent.yaml, config.yaml, serve.yaml, sink.yaml, stream.yaml]
images:
  - { name: laterank-node, newName: registry.example.com/laterank-node, newTag: "0.1.0" }
  - { name: laterank-server, newName: registry.example.com/laterank-server, newTag: "0.1.0" }
