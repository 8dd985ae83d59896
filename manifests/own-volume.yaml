# Many provisioners hand a new volume to root, and the steps run as user 1000. Once:
#   kubectl create -f manifests/own-volume.yaml -n NAMESPACE
# Only root can change an owner, so a restricted namespace refuses this Job's pod. There, have the
# storage class give the volume to user 1000, or run this before the namespace gets that level.
apiVersion: batch/v1
kind: Job
metadata:
  generateName: kfp-finetune-own-volume-
spec:
  ttlSecondsAfterFinished: 600
  template:
    metadata:
      labels:
        sidecar.istio.io/inject: "false"
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      containers:
        - name: chown
          image: docker.io/library/busybox:1.36
          command: [chown, "1000:1000", /store]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL], add: [CHOWN] }
            seccompProfile: { type: RuntimeDefault }
          resources:
            requests: { cpu: 10m, memory: 16Mi }
            limits: { cpu: 100m, memory: 64Mi }
          volumeMounts:
            - { name: store, mountPath: /store }
      volumes:
        - name: store
          persistentVolumeClaim:
            claimName: kfp-finetune
