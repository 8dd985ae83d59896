# A site's defaults, for kfp-finetune compile --config. See docs/rollout.md.
image: registry.example.com/kfp-finetune:0.1.0-cuda
gpus_per_node: 1
tolerations: [{key: nvidia.com/gpu, operator: Exists}]
labels: {team: search}

step_labels: {team: search}
step_env:
  HF_ENDPOINT: https://hub-mirror.example.com
  HTTPS_PROXY: http://proxy.example.com:3128
  NO_PROXY: .svc,.example.com
ca_bundle: company-ca
model_cache: shared-models
notify: team-webhook
