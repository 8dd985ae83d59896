# A pod that mounts the store for an hour, to copy from it or to run kfp-finetune on it.
apiVersion: v1
kind: Pod
metadata:
  name: kfp-finetune-store
  labels:
    sidecar.istio.io/inject: "false"
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  automountServiceAccountToken: false
  containers:
    - name: shell
      image: registry.example.com/kfp-finetune:0.1.0
      command: [sleep, "3600"]
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
        seccompProfile: { type: RuntimeDefault }
      resources:
        requests: { cpu: 100m, memory: 256Mi }
        limits: { cpu: "2", memory: 2Gi }
      volumeMounts:
        - { name: store, mountPath: /mnt/kfp-finetune }
  volumes:
    - name: store
      persistentVolumeClaim:
        claimName: kfp-finetune
