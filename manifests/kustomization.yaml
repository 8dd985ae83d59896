# kubectl apply -k manifests -n NAMESPACE
# With Kubeflow Trainer installed, apply manifests/trainer in its place.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [base]
